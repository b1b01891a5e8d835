"""Benchmarks of `check`, with and without a released stage."""

import shutil
import statistics

from tests.benchmarks.timing import (
    DATA_DIRECTORY,
    T1_PREDICTION,
    VERDICT_EXIT_STATUSES,
    build_lower_bound_command,
    build_peer_command,
    build_vecheck_command,
    ensure_inputs,
    format_time_ratio,
    measure_command,
    measure_interleaved,
    print_row,
    print_table_header,
    time_expression,
)

SHAPES = {
    "1,000 × 500": "T2-1000-pred-csr",
    "25,179 × 500, dense": "T2-25179-pred-dense",
    "168,000 × 500, CSC": "T2-168000-pred-csc",
    "168,000 × 500, dense": "T2-168000-pred-dense",
    "168,000 × 500, 100,000 labels, under T1": "T2-168000-pred-labels",
    "1,000 × 32,285": "T1-1000-pred-csr",
    "51,180 × 32,285, CSR": "T1-51180-pred-csr",
    "51,180 × 32,285, CSC": "T1-51180-pred-csc",
    "float64, dense": f"{T1_PREDICTION}-float64",
    "lzf": f"{T1_PREDICTION}-lzf",
    "gzip with shuffle": f"{T1_PREDICTION}-shuffle",
    "chunks of 256 values": f"{T1_PREDICTION}-tiny",
    "chunks of 256 values, gzip": f"{T1_PREDICTION}-tinygzip",
    "one gzip chunk, dense": f"{T1_PREDICTION}-huge",
    "one gzip chunk, CSR": f"{T1_PREDICTION}-hugecsr",
    "unsorted indices": f"{T1_PREDICTION}-unsorted",
    "every index twice, unsorted": f"{T1_PREDICTION}-repeated",
    "fully filled CSR": f"{T1_PREDICTION}-filled",
    "with a raw layer": f"{T1_PREDICTION}-raw",
    "5% noise, CSC": f"{T1_PREDICTION}-noisy",
    "noise on every value, dense": f"{T1_PREDICTION}-noisydense",
    "every value negative, CSC": f"{T1_PREDICTION}-negative",
    "raw counts, CSC": f"{T1_PREDICTION}-counts",
    "log2, CSC": f"{T1_PREDICTION}-log2",
    "1,000 × 500, 3,000 entries in uns": "T2-1000-pred-uns",
    "32,285 wrong gene names": f"{T1_PREDICTION}-names",
}


def benchmark_check_layouts():
    headers = ("Layout", "vecheck", "official", "load", "stream", "lower bound", "vs faster loader", "vs stream")
    print_table_header("check, 5,118 × 32,285", *headers)
    layouts = ("csr", "csc", "csr+gzip", "dense", "dense+gzip")
    speedups = []
    max_speedups = []
    for layout, path in zip(layouts, ensure_inputs(*(f"{T1_PREDICTION}-{layout}" for layout in layouts)), strict=True):
        commands = [
            build_vecheck_command(f"check {path} -c T1.toml"),
            *(build_peer_command(method, path, "T1") for method in ("official", "load", "stream")),
            build_lower_bound_command("check", "T1", path),
        ]
        check, official, load, stream, lower_bound = measure_interleaved(commands, 15)
        faster_loader = min(official, load)
        speedups.append(faster_loader.seconds / check.seconds)
        max_speedups.append(faster_loader.seconds / lower_bound.seconds)
        ratios = (format_time_ratio(faster_loader, check), format_time_ratio(stream, check))
        print_row(layout, check, official, load, stream, f"{lower_bound.seconds:.2f} s", *ratios)
    print(f"\nGeometric mean against the faster loader: {statistics.geometric_mean(speedups):.1f}x")
    mean_max_speedup = statistics.geometric_mean(max_speedups)
    print(f"The lower bound's: {mean_max_speedup:.1f}x, and {min(max_speedups):.1f}x on its worst layout")


def benchmark_check_shapes():
    print_table_header("check, other shapes", "File", "vecheck", "Python API", "load", "vs load")
    for (title, name), path in zip(SHAPES.items(), ensure_inputs(*SHAPES.values()), strict=True):
        panel = name[:2]
        has_wrong_genes = "under T1" in title or "names" in name
        contract = "T1.toml" if has_wrong_genes else f"{panel}.toml"
        genes = "T1.txt" if has_wrong_genes else None
        command = build_vecheck_command(f"check {path} -c {contract}" + (f" --genes {genes}" if genes else ""))
        check, load = measure_interleaved([command, build_peer_command("load", path, panel)], 2, VERDICT_EXIT_STATUSES)
        api_seconds = time_expression(f"vecheck.check({path!r}, {contract!r}, {genes!r})")
        print_row(title, check, f"{api_seconds:.2f} s", load, format_time_ratio(load, check))


def benchmark_check_against():
    print_table_header("check beside a stage whose summary is cached", "Layout", "plain", "--against", "ratio")
    stage, small_prediction = ensure_inputs("T1-25000-ref-csc", "T1-100-pred-csr")
    for layout in ("csr", "csc", "csr+gzip", "dense"):
        [path] = ensure_inputs(f"{T1_PREDICTION}-{layout}")
        against_command = build_vecheck_command(f"check {path} -c T1.toml --against {stage}")
        measure_command(against_command)  # warms the stage summary cache
        baseline, against = measure_interleaved([build_vecheck_command(f"check {path} -c T1.toml"), against_command])
        print_row(layout, baseline, against, format_time_ratio(against, baseline))
    print_table_header("Summarising a T1 stage of 25,000 cells", "vecheck", "anndata and a PCA", "speed-up")
    commands = [
        build_vecheck_command(f"check {small_prediction} -c T1.toml --against {stage}"),
        build_peer_command("pca", stage, "T1"),
    ]
    check, pca = measure_interleaved(
        commands, 2, setup=lambda: shutil.rmtree(DATA_DIRECTORY / "home/cache", ignore_errors=True)
    )
    print_row(check, pca, format_time_ratio(pca, check))
