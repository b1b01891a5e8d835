"""Benchmarks of `metrics` and `score`, compared with veckit."""

from tests.benchmarks.timing import (
    LOWER_BOUND_SCRIPT,
    T1_PREDICTION,
    build_lower_bound_command,
    build_vecheck_command,
    ensure_inputs,
    format_time_ratio,
    measure_interleaved,
    print_row,
    print_table_header,
    time_expression,
)
from tests.oracle import ORACLE_BIN

# Of the prediction, the target and the reference.
CELL_COUNTS = {"T1": (5118, 1249, 1706), "T2": (25179, 8393, 5374), "T3": (7449, 2320, 2483)}


def ensure_scoring_inputs(task, cell_counts):
    """Return the paths of a prediction, a target and a reference."""
    panel = "T1" if task == "T1" else "T2"
    specs = zip(cell_counts, ("pred-csr", "target-csc", "ref-csc"), strict=True)
    return ensure_inputs(*(f"{panel}-{cell_count}-{suffix}" for cell_count, suffix in specs))


def get_veckit_reference_option(task):
    return "wt" if task == "T3" else "reference"


def time_in_memory_protocol(*paths):
    """Return the time of the anchors and one score in seconds, excluding loading and subsampling."""
    setup = f"""import anndata
from vecheck.scoring.dataset import CellDataset
from vecheck.scoring.protocol import SeedEvaluator
from vecheck.scoring.sampling import sample_row_indices
prediction, *stages = (anndata.read_h5ad(path).X for path in {paths!r})
contract = vecheck.load_contract("T1.toml")
subsamples = [x[sample_row_indices(x.shape[0], round(0.1 * x.shape[0]), 0)] for x in stages]"""
    evaluator = "SeedEvaluator(*map(CellDataset, subsamples), contract, 0)"
    return time_expression(f"{evaluator}.score_prediction(CellDataset(prediction))", 3, setup)


def benchmark_metrics():
    headers = ("Task", "veckit", "ranked", "speed-up", "--all", "speed-up", "lower bound", "its speed-up")
    print_table_header("metrics", *headers)
    for task, cell_counts in CELL_COUNTS.items():
        paths = ensure_scoring_inputs(task, cell_counts)
        prediction, target, reference = paths
        reference_option = get_veckit_reference_option(task)
        veckit_arguments = f"--task {task} --input {prediction} --target {target} --{reference_option} {reference}"
        arguments = f"metrics {prediction} --target {target} --reference {reference} -c {task}.toml"
        commands = [
            [ORACLE_BIN / "veckit", *veckit_arguments.split()],
            build_vecheck_command(arguments),
            build_vecheck_command(f"{arguments} --all"),
            build_lower_bound_command("score", task, *paths),
        ]
        veckit, ranked, all_metrics, lower_bound = measure_interleaved(commands, 5)
        results = (ranked, format_time_ratio(veckit, ranked), all_metrics, format_time_ratio(veckit, all_metrics))
        print_row(task, veckit, *results, f"{lower_bound.seconds:.2f} s", format_time_ratio(veckit, lower_bound))


def benchmark_full_stages():
    print_table_header("Whole T1 stages, 17,000 cells each", "Command", "Cost", "lower bound of the checks")
    target, reference, large_prediction, prediction = ensure_inputs(
        "T1-17000-target-csc", "T1-17000-ref-csc", "T1-17000-pred-csc", f"{T1_PREDICTION}-csr"
    )
    for subcommand, path, cell_count in (
        ("score", prediction, 5118),
        ("score", large_prediction, 17_000),
        ("metrics", large_prediction, 17_000),
    ):
        commands = [
            build_vecheck_command(f"{subcommand} {path} --target {target} --reference {reference} -c T1.toml"),
            build_lower_bound_command("check", "T1", path, target, reference),
        ]
        measurement, lower_bound = measure_interleaved(commands, 3)
        print_row(f"{subcommand}, {cell_count:,} cells", measurement, f"{lower_bound.seconds:.2f} s")
    seconds = time_in_memory_protocol(prediction, target, reference)
    print(f"\nThe anchors and the score of 5,118 cells, with all cells in memory: {seconds:.2f} s")


def benchmark_scorer():
    print_table_header(
        "One more candidate",
        "Task",
        "veckit.score",
        "Scorer.score",
        "speed-up",
        "lower bound",
        "its speed-up",
        "with why",
    )
    for task, (prediction_count, target_count, reference_count) in CELL_COUNTS.items():
        prediction, target, reference = ensure_scoring_inputs(task, CELL_COUNTS[task])
        veckit_call = (
            f"veckit.score({task!r}, {prediction!r}, {target!r}, {get_veckit_reference_option(task)}={reference!r})"
        )
        # A Scorer uses half of its target as the ground truth, so doubling the target makes the sizes equal.
        _, doubled_target, _ = ensure_scoring_inputs(task, (prediction_count, 2 * target_count, reference_count))
        setup = (
            f"import anndata; candidate = anndata.read_h5ad({prediction!r})\n"
            f"scorer = vecheck.Scorer({doubled_target!r}, {reference!r}, '{task}.toml', subsample=1)"
        )
        bound_setup = f"""{setup}
import runpy
from vecheck.scoring.dataset import CellDataset
check = runpy.run_path({str(LOWER_BOUND_SCRIPT)!r})["check_in_memory_csr"]
[group] = scorer._ground_truth.group_scorers.values()"""
        metrics = "group.compute_total(CellDataset(candidate.X, candidate.obsm.get('spatial_3D')))"
        calls = [
            (veckit_call, 2, "import veckit", ORACLE_BIN / "python"),
            ("scorer.score(candidate)", 20, setup),
            (f"(check(candidate.X), {metrics})", 20, bound_setup),
            ("scorer.score(candidate, why=True)", 4, setup),
        ]
        rounds = [[time_expression(*call) for call in calls] for _ in range(2)]
        veckit_seconds, seconds, bound_seconds, why_seconds = map(min, *rounds, strict=True)
        results = [
            text for value in (seconds, bound_seconds) for text in (f"{value:.3f} s", f"{veckit_seconds / value:.0f}x")
        ]
        print_row(task, f"{veckit_seconds:.2f} s", *results, f"{why_seconds:.2f} s")
