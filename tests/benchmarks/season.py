"""Benchmarks of a season: the overhead of duplicate detection in intake, and the ranking of the teams."""

import csv
import resource
import shutil
import subprocess
import sys
from pathlib import Path

from tests.benchmarks.timing import (
    DATA_DIRECTORY,
    ENVIRONMENT,
    build_vecheck_command,
    measure_command,
    print_row,
    print_table_header,
    time_expression,
)

BOARD = "T2:heart:val_extrap"
UPLOAD_CELL_COUNT = 1000
RELEASED_CELL_COUNT = 25_000
LATE_UPLOAD_COUNT = 20
DUPLICATE_INTERVAL = 20
UPLOADS_PER_TEAM = 4


def is_duplicate(upload_index):
    return upload_index % DUPLICATE_INTERVAL == DUPLICATE_INTERVAL - 1


def write_uploads(directory, upload_count, from_released):
    """Write the uploads. Every twentieth duplicates an earlier one, with shuffled rows and low noise."""
    import anndata
    import numpy as np

    from vecheck.fixtures import Embryo, save

    rng = np.random.default_rng(0)
    embryo = Embryo.for_board(BOARD)
    released = embryo.sample(RELEASED_CELL_COUNT, 9.5)
    for name in ("inbox", "late"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    for index in range(upload_count + LATE_UPLOAD_COUNT):
        if is_duplicate(index):
            original_index = DUPLICATE_INTERVAL * rng.integers(min(index, upload_count - 1) // DUPLICATE_INTERVAL + 1)
            original = anndata.read_h5ad(directory / f"inbox/{original_index:05}.h5ad")
            upload = original[rng.permutation(UPLOAD_CELL_COUNT)].copy()
            upload.X.data += rng.normal(0, 0.001, upload.X.nnz).astype(np.float32)
        elif from_released:
            upload = released[rng.choice(RELEASED_CELL_COUNT, UPLOAD_CELL_COUNT, replace=False)].copy()
            factors = rng.lognormal(0, 0.3, upload.n_vars).astype(np.float32)
            upload.X.data = np.log1p(np.expm1(upload.X.data) * factors[upload.X.indices])
        else:
            upload = embryo.sample(UPLOAD_CELL_COUNT, 10.3, seed=index + 1)
        save(upload, directory / ("inbox" if index < upload_count else "late") / f"{index:05}.h5ad", "csr")
    save(released, directory / "released.h5ad", "csr")


def run_generator(function_name, directory_name, *arguments):
    """Call a `write_` function of this module in a subprocess, so that this process stays small."""
    call = f"{function_name}(DATA_DIRECTORY / {directory_name!r}, *{arguments!r})"
    code = f"from tests.benchmarks.season import DATA_DIRECTORY, {function_name}; {call}"
    subprocess.run([sys.executable, "-c", code], check=True, env=ENVIRONMENT)


def ensure_uploads(name, upload_count, from_released):
    if not (DATA_DIRECTORY / name / "released.h5ad").exists():
        run_generator("write_uploads", name, upload_count, from_released)


def measure_with_cpu_time(arguments):
    """Return the measurement, and the CPU seconds of the command and all its workers."""
    usage_before = resource.getrusage(resource.RUSAGE_CHILDREN)
    measurement = measure_command(build_vecheck_command(arguments))
    usage_after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return measurement, sum(usage_after[:2]) - sum(usage_before[:2])


def summarize_detections(output_directory):
    """Return the true positives as "N of M", and the count of false positives."""
    with (output_directory / "summary.csv").open() as file:
        rows = list(csv.DictReader(file))
    labels = [is_duplicate(int(Path(row["path"]).stem)) for row in rows]
    flagged_labels = [label for label, row in zip(labels, rows, strict=True) if row["similar_to"]]
    return f"{sum(flagged_labels)} of {sum(labels)}", flagged_labels.count(False)


def benchmark_season(upload_count, from_released):
    name = f"season-{upload_count}-{'released' if from_released else 'new'}"
    directory = DATA_DIRECTORY / name
    ensure_uploads(name, upload_count, from_released)
    description = "changed released cells, with --against" if from_released else "new cells"
    headers = ("Run", "Cost", "Processor", "Ratio", "Copies marked", "Others marked")
    print_table_header(f"intake, {upload_count:,} uploads of {description}", *headers)
    arguments = f"intake {name}/inbox --output {name}/output -c {BOARD}"
    arguments += f" --against {name}/released.h5ad" if from_released else ""
    shutil.rmtree(directory / "inbox/late", ignore_errors=True)
    shutil.rmtree(directory / "output", ignore_errors=True)
    baseline, baseline_cpu_seconds = measure_with_cpu_time(f"{arguments} --no-copies")
    print_row("with --no-copies", baseline, f"{baseline_cpu_seconds:.1f} s", "1", "", "")
    shutil.rmtree(directory / "output")

    def benchmark_run(title):
        measurement, cpu_seconds = measure_with_cpu_time(arguments)
        ratio = f"{cpu_seconds / baseline_cpu_seconds:.2f}"
        print_row(title, measurement, f"{cpu_seconds:.1f} s", ratio, *summarize_detections(directory / "output"))

    benchmark_run("first run")
    benchmark_run("again, nothing new")
    shutil.copytree(directory / "late", directory / "inbox/late")
    benchmark_run(f"again, {LATE_UPLOAD_COUNT} new")


def benchmark_seasons(upload_count=2000):
    for from_released in (False, True):
        benchmark_season(upload_count, from_released)


def write_team_uploads(directory, team_count):
    """Write a small board, and `UPLOADS_PER_TEAM` predictions of varying quality for each team."""
    from vecheck.fixtures import Embryo, save

    embryo = Embryo(100, density=0.3)
    for index in range(team_count * UPLOADS_PER_TEAM):
        path = directory / f"inbox/team{index % team_count}/{index}.h5ad"
        path.parent.mkdir(parents=True, exist_ok=True)
        save(embryo.sample(150, 9.6 + index % 83 / 100, seed=index + 1), path)
    (directory / "genes.txt").write_text("\n".join(embryo.genes))
    contract_toml = 'extends = "T1:val"\nname = "teams"\n[genes]\nfile = "genes.txt"\n[cells]\nmin = 1\n'
    (directory / "contract.toml").write_text(contract_toml)
    save(embryo.sample(400, 9.5), directory / "reference.h5ad")
    save(embryo.sample(600, 10.5), directory / "target.h5ad")


def benchmark_rank():
    print_table_header(f"rank, {UPLOADS_PER_TEAM} uploads a team", "Teams", "Cost", "Python API")
    for team_count in (10, 100):
        name = f"teams-{team_count}"
        if not (DATA_DIRECTORY / name / "target.h5ad").exists():
            run_generator("write_team_uploads", name, team_count)
        stage_options = f"--target {name}/target.h5ad --reference {name}/reference.h5ad --seeds 5"
        intake_arguments = f"intake {name}/inbox --output {name}/output -c {name}/contract.toml {stage_options}"
        measure_command(build_vecheck_command(intake_arguments))
        seconds = time_expression(f"vecheck.rank_teams(['{name}/output'])")
        print_row(team_count, measure_command(build_vecheck_command(f"rank {name}/output")), f"{seconds:.2f} s")
