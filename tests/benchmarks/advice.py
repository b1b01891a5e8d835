"""CPU time of `--why` and of calibration on the largest T1 file."""

import subprocess

from tests.benchmarks.timing import (
    DATA_DIRECTORY,
    ENVIRONMENT,
    PYTHON,
    T1_PREDICTION,
    ensure_inputs,
    print_row,
    print_table_header,
)

_SETUP_CODE = """
import resource, sys, time, anndata, vecheck
prediction, target, reference = sys.argv[1:]

def measure_cpu_seconds(function, *arguments, **options):
    start_time = time.process_time()
    return function(*arguments, **options), time.process_time() - start_time
"""
# The lower bound is what `reachable_points` requires by definition: one scoring, then each advised script and the
# scoring of its result.
_WHY_CODE = """
scorer = vecheck.Scorer(target, reference, "T1.toml")
adata = anndata.read_h5ad(prediction)
plain_seconds = min(measure_cpu_seconds(scorer.score, adata)[1] for _ in range(2))
(_, first_seconds), (result, later_seconds) = (measure_cpu_seconds(scorer.score, adata, why=True) for _ in range(2))
scripts = {entry.script for entry in result.why if entry.script}
min_seconds = plain_seconds
for script in scripts:
    namespace = {"adata": adata}
    min_seconds += measure_cpu_seconds(exec, script, namespace)[1]
    min_seconds += measure_cpu_seconds(scorer.score, namespace["adata"])[1]
print(f"{plain_seconds:.2f} s", len(scripts), sep="\\n")
for seconds in (first_seconds, later_seconds, min_seconds):
    print(f"{seconds:.1f} s, {seconds / plain_seconds:.1f}x")
"""
_CALIBRATION_CALLS = {
    "build_submission": 'vecheck.build_submission(anndata.read_h5ad(prediction), "T1.toml", {options}, calibrate=True)',
    "fix": 'vecheck.fix(prediction, "calibrated.h5ad", "T1.toml", {options}, allow=["calibrate"], force=True)',
}
_USAGE_CODE = """
megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1e-6 if sys.platform == "darwin" else 1024e-6)
print(f"{time.process_time():.1f} s", f"{megabytes:,.0f} MB", sep="\\n")
"""


def run_measurement(code, variant):
    """Run `code` in a new process on the prediction `variant`, and return the lines that it prints."""
    paths = ensure_inputs(f"{T1_PREDICTION}-{variant}", "T1-6000-target-csr", "T1-6000-ref-csr")
    command = [PYTHON, "-Wignore", "-c", _SETUP_CODE + code, *paths]
    return subprocess.check_output(command, cwd=DATA_DIRECTORY, env=ENVIRONMENT, text=True).splitlines()


def benchmark_why():
    print_table_header("Why, in a Scorer", "Prediction", "Score", "Remedies", "First why", "Later why", "Lower bound")
    for variant in ("csr", "noisydense"):
        print_row(variant, *run_measurement(_WHY_CODE, variant))


def benchmark_calibration():
    print_table_header("Calibration of a dense file, from start-up", "Call", "CPU time", "Peak memory")
    for name, call in _CALIBRATION_CALLS.items():
        print_row(name, *run_measurement(call.format(options="against=reference") + _USAGE_CODE, "noisydense"))
