"""An on-disk cache of stage summaries. Every failure is a cache miss, so it costs time but never changes a result."""

import hashlib
import io
import os
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from vecheck.defaults import __version__
from vecheck.fileio.outputs import make_directory, replace_file_atomically
from vecheck.hdf5.errors import ReadError
from vecheck.hdf5.files import read_file_signature
from vecheck.profiling.stage_comparison.cell_model import CellMeasurements, CellModel, DuplicateStats
from vecheck.profiling.stage_comparison.gene_model import GeneMeasurements, GeneModel
from vecheck.profiling.stage_comparison.geometry import GeometryStats
from vecheck.profiling.stage_comparison.sample_stats import SampleSizeCurve, SampleStats, StagePcaModel
from vecheck.profiling.stage_comparison.summary import StageSummary
from vecheck.profiling.stage_comparison.value_stats import ValueStats
from vecheck.schemas import Contract, VecheckError

_FORMAT_VERSION = 10  # increment it with any change to the content of a summary
_SAMPLED_CHUNK_COUNT = 64
_SAMPLED_CHUNK_BYTES = 4096
_CHECKSUM_BYTES = 32
_SUMMARY_FIELDS = [field.name for field in fields(StageSummary) if field.name != "name"]
_RECORD_TYPES: dict[str, Any] = {
    record_type.__name__: record_type
    for record_type in (
        CellMeasurements, CellModel, DuplicateStats, GeneMeasurements, GeneModel, GeometryStats, SampleSizeCurve,
        SampleStats, StagePcaModel, ValueStats,
    )
}  # fmt: skip


def get_stage_cache_directory() -> Path:
    """Return the cache directory: under $VECHECK_HOME if it is set, and otherwise in the user's cache directory."""
    from platformdirs import user_cache_path  # deferred: a score of in-memory stages never uses the cache

    home = os.environ.get("VECHECK_HOME")
    return (Path(home, "cache") if home else user_cache_path("vecheck")) / "stages"


class StageSummaryCache:
    """The cache entry for one stage file and the contract settings that affect its summary.

    An entry is a checksum followed by .npy arrays. The checksum covers the stage's digest and the arrays, so it detects
    both a stale entry and a corrupted one.
    """

    def __init__(self, stage_path: Path, contract: Contract) -> None:
        key = (
            contract.genes.sha256,
            contract.expression,
            contract.coordinates,
            contract.labels.column,
            contract.limits,
            stage_path.resolve(),
        )
        self._path = get_stage_cache_directory() / hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
        self._stage_digest = b""
        with suppress(ReadError, OSError):  # the validation of the stage reports the error
            self._stage_digest = _compute_stage_digest(stage_path)

    def read_summary(self) -> StageSummary | None:
        """Return the cached summary with an empty name, or None if the entry is absent, stale or corrupted."""
        try:
            entry = self._path.read_bytes()
        except OSError:
            return None
        payload = entry[_CHECKSUM_BYTES:]
        if not self._stage_digest or entry[:_CHECKSUM_BYTES] != self._compute_checksum(payload):
            return None
        return _deserialize_summary(payload)

    def write_summary(self, summary: StageSummary) -> None:
        """Replace the entry atomically. Write errors are ignored."""
        payload = _serialize_summary(summary)
        with suppress(VecheckError, OSError):
            make_directory(self._path.parent)
            with replace_file_atomically(self._path, mode=0o600) as temp_path:  # the stages are not public
                temp_path.write_bytes(self._compute_checksum(payload) + payload)

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._stage_digest + payload).digest()


def _compute_stage_digest(stage_path: Path) -> bytes:
    """Hash the file signature, and also sampled chunks, because some file systems have coarse timestamps."""
    signature = read_file_signature(stage_path)
    digest = hashlib.sha256(repr((_FORMAT_VERSION, __version__, signature)).encode())
    with stage_path.open("rb") as file:
        for chunk_index in range(_SAMPLED_CHUNK_COUNT):
            file.seek(signature.size * chunk_index // _SAMPLED_CHUNK_COUNT)
            digest.update(file.read(_SAMPLED_CHUNK_BYTES))
    return digest.digest()


def _serialize_summary(summary: StageSummary) -> bytes:
    stream = io.BytesIO()
    for name in _SUMMARY_FIELDS:
        _write_value(stream, getattr(summary, name))
    return stream.getvalue()


def _write_value(stream: io.BytesIO, value: object) -> None:
    """Write an array or a scalar. A record or None is written as its type name, followed by its fields."""
    is_record = value is None or isinstance(value, tuple)
    np.lib.format.write_array(stream, np.asarray(type(value).__name__ if is_record else value), allow_pickle=False)
    for item in value if isinstance(value, tuple) else ():
        _write_value(stream, item)


def _deserialize_summary(payload: bytes) -> StageSummary:
    stream = io.BytesIO(payload)
    return StageSummary(name="", **{name: _read_value(stream) for name in _SUMMARY_FIELDS})


def _read_value(stream: io.BytesIO) -> Any:
    array = np.lib.format.read_array(stream)
    if array.ndim:
        return array
    value = array.item()
    if not isinstance(value, str):
        return value
    record_type = _RECORD_TYPES.get(value)
    return record_type(*[_read_value(stream) for _ in record_type._fields]) if record_type else None
