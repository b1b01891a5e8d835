"""Names and defaults shared by the library and the CLI. It imports only `typing`, so that --help stays fast."""

from typing import Final, Literal

__version__ = "0.3.0"

RepairStepName = Literal[
    "portable", "float32", "transpose", "coordinates", "strip", "respell", "rename", "drop-genes", "reorder", "relabel",
    "clip", "renormalise", "subsample", "calibrate", "compress",
]  # fmt: skip
LOSSY_REPAIR_STEPS: tuple[RepairStepName, ...] = (
    "drop-genes",
    "subsample",
    "renormalise",
    "clip",
    "strip",
    "calibrate",
)
BASELINE_METHODS = ("carry-forward", "wild-type", "linear")
DEFAULT_SUBSAMPLE: Final = "auto"
DEFAULT_AUDIT_SEED_COUNT = 5
DEFAULT_WORKER_TIMEOUT_SECONDS = 300.0
DEFAULT_WORKER_MEMORY_MB = 4000
DEFAULT_UPLOAD_TIMEOUT_SECONDS = 600.0
