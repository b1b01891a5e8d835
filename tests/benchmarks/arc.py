"""Benchmarks at the scale of Arc's Virtual Cell Challenge. `arc_inputs` writes the files, in a subprocess."""

import csv
import json
import math
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

from tests.benchmarks.timing import (
    DATA_DIRECTORY,
    build_vecheck_command,
    format_time_ratio,
    measure_command,
    print_row,
    print_table_header,
)
from tests.oracle import ARC_BIN

_HEADERS = ("Command", "Wall time and peak memory", "CPU time")


def ensure_arc_inputs(case, *roles):
    subprocess.run([sys.executable, "-m", "tests.benchmarks.arc_inputs", case, *roles], check=True)


def measure_row(label, command):
    def get_cpu_seconds():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start_seconds = get_cpu_seconds()
    measurement = measure_command(command)
    print_row(label, measurement, f"{get_cpu_seconds() - start_seconds:.1f} s")
    return measurement


def measure_vecheck(command, case, options=""):
    arguments = f"{command} {case}/prediction.h5ad -c {case}/arc.toml {options}"
    return measure_row(f"vecheck {command}", build_vecheck_command(arguments))


def measure_scoring(command, case):
    return measure_vecheck(command, case, f"--target {case}/target.h5ad --output {case}/{command}.json --force")


def benchmark_arc_check():
    ensure_arc_inputs("arc-full", "prediction")
    print_table_header("Arc: 3 contexts × 300 perturbations × 400 cells, 1,000 stored counts a cell", *_HEADERS)
    measure_vecheck("check", "arc-full")
    measure_vecheck("pack", "arc-full", "--output arc-full/prediction.vcc --force")


def benchmark_arc_metrics():
    ensure_arc_inputs("arc-50", "prediction", "target")
    print_table_header("Arc: 50 perturbations × 400 cells and 4,000 controls", *_HEADERS)
    measure_scoring("metrics", "arc-50")
    measure_scoring("score", "arc-50")


def benchmark_arc_peer():
    """Run both tools on the same cells, one after the other, and compare their values."""
    ensure_arc_inputs("arc-50", "prediction", "prediction-with-controls", "target")
    for path in (DATA_DIRECTORY / "arc-50").glob("*.h5ad"):  # so that both tools read from the page cache
        with path.open("rb") as source, Path(os.devnull).open("wb") as destination:
            shutil.copyfileobj(source, destination)
    print_table_header("Arc: 50 perturbations × 400 cells and 4,000 controls, side by side", *_HEADERS)
    measurement = measure_scoring("metrics", "arc-50")
    output_directory = DATA_DIRECTORY / "arc-50/peer"
    shutil.rmtree(output_directory, ignore_errors=True)
    arguments = "run -ap arc-50/prediction-with-controls.h5ad -ar arc-50/target.h5ad --preset vcc2026 -o arc-50/peer"
    peer_measurement = measure_row("cell-eval2 run", [ARC_BIN / "cell-eval2", *arguments.split()])
    print(f"\nSpeed-up: {format_time_ratio(peer_measurement, measurement)}.")
    print_metric_comparison(DATA_DIRECTORY / "arc-50/metrics.json", output_directory / "agg_results.csv")


def print_metric_comparison(result_path, peer_result_path):
    rows = csv.DictReader(peer_result_path.read_text().splitlines())
    peer_values = next(row for row in rows if row["statistic"] == "mean")
    print_table_header("Arc: agreement", "Metric", "vecheck", "cell-eval2", "Difference")
    for name, value in json.loads(result_path.read_text())["metrics"].items():
        actual, expected = math.nan if value is None else value, float(peer_values[name] or math.nan)
        print_row(name, f"{actual:.9f}", f"{expected:.9f}", f"{abs(actual - expected):.1e}")


def benchmark_arc_context():
    ensure_arc_inputs("arc-300", "prediction", "target")
    print_table_header("Arc: one whole context, 300 perturbations × 400 cells and 4,000 controls", *_HEADERS)
    measure_scoring("metrics", "arc-300")
    measure_vecheck("pack", "arc-300", "--output arc-300/prediction.vcc --force")
