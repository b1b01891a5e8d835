"""`make bench-detection`: detection and false positive rates on real and simulated cells, as Markdown."""

import sys
from collections import Counter

import numpy as np

from tests.benchmarks.timing import print_row, print_table_header
from tests.detection_benchmark import handling
from tests.detection_benchmark.advice import print_advice_table
from tests.detection_benchmark.audit import print_false_alarm_table, print_resolution_table
from tests.detection_benchmark.calibration import print_calibration_tables
from tests.detection_benchmark.datasets import (
    check_saved_sample,
    get_error_and_warning_codes,
    load_real_stage_pairs,
    load_small_panel_pairs,
    make_pair_scorer,
)
from tests.detection_benchmark.duplicates import print_duplicate_tables
from tests.detection_benchmark.held_out import defects as held_out_defects
from tests.detection_benchmark.held_out import scale as held_out_scale
from tests.detection_benchmark.held_out import stages as held_out_stages
from tests.detection_benchmark.held_out.simulation import simulate_lineage_stage_pair
from tests.detection_benchmark.leads import print_lead_table
from tests.detection_benchmark.sampling import print_sampling_tables
from tests.detection_benchmark.scale_hints import print_scale_hint_table
from tests.detection_benchmark.true_stages import print_true_stage_table
from tests.support import SHARED_DATA_DIRECTORY
from vecheck.fixtures import cases as tuning_cases
from vecheck.fixtures.defects import DEFECTS
from vecheck.fixtures.samples import make_contract_for_sample, simulate_stage_pair, split_later_stage
from vecheck.pipeline.stage_summaries import load_stage_summary
from vecheck.pipeline.validate import validate_input
from vecheck.render.messages import MIN_SIGNIFICANT_GAIN

SMOOTHING_CODES = {"released-spread", "released-values"}
LAYOUTS = ("csr", "csc", "dense")


def load_tuning_pairs():
    simulated_pairs = {
        "simulated, 4% non-zero": simulate_stage_pair(density=0.04, seed=1),
        "simulated, 13% non-zero": simulate_stage_pair(),
        "simulated, 32,285 genes": simulate_stage_pair(32285, 400),
    }
    return (load_real_stage_pairs() if SHARED_DATA_DIRECTORY.is_dir() else {}) | simulated_pairs


def load_all_pairs():
    return load_tuning_pairs() | {"second simulator": simulate_lineage_stage_pair()}


def load_stage_pairs():
    pairs = {"simulated": simulate_stage_pair(), "second simulator": simulate_lineage_stage_pair()}
    if not SHARED_DATA_DIRECTORY.is_dir():
        return pairs
    real_pairs = load_real_stage_pairs() | load_small_panel_pairs()
    names = (
        "worm, middle to late, 2,000 genes",
        "worm, early to middle, 500 genes",
        "seqFISH, embryo 1 to 2",
        "heart, odd to even sections",
        "THP-1, control to knockouts",
    )
    return {name: real_pairs[name] for name in names} | pairs


def load_distinct_target_pairs():
    names = ("worm, early to middle", "worm, middle to late", "seqFISH, embryo 1 to 2", "seqFISH, embryo 2 to 3")
    return {name: load_real_stage_pairs()[name] for name in (*names, "heart, odd to even sections")}


def iter_predictions(make_prediction, pairs):
    for index, (pair_name, pair) in enumerate(pairs.items()):
        if (sample := make_prediction(pair, np.random.default_rng(index))) is not None:
            yield pair_name, pair, sample, LAYOUTS[index % len(LAYOUTS)]


def format_frequencies(values):
    return ", ".join(f"{value} {count}" for value, count in Counter(values).most_common())


def format_true_count(outcomes):
    return f"{sum(map(bool, outcomes))} of {len(outcomes)}"


def format_detections(code_sets):
    return format_true_count(code_sets), format_frequencies(code for codes in code_sets for code in codes)


def print_false_positive_table(title, cases, pairs, find_false_positives):
    print_table_header(title, "File", "Valid", "False alarms")
    all_outcomes = []
    for case_name, make_prediction in cases.items():
        codes_by_pair = {
            pair_name: find_false_positives(case_name, pair_name, sample, layout)
            for pair_name, _, sample, layout in iter_predictions(make_prediction, pairs)
        }
        outcomes = [not codes for codes in codes_by_pair.values()]
        details = [f"{' '.join(sorted(codes))} ({pair_name})" for pair_name, codes in codes_by_pair.items() if codes]
        print_row(case_name, format_true_count(outcomes), "; ".join(details))
        all_outcomes += outcomes
    print(f"\nValid: {format_true_count(all_outcomes)}.")


def print_scale_tables(title, case_module, pairs):
    print_table_header(f"Mistakes of scale, {title}", "File", "Caught", "Codes", "fix offered")
    all_code_sets = []
    for case_name, make_prediction in case_module.CORRUPTED_SCALE_CASES.items():
        reports = [
            check_saved_sample(sample, layout) for *_, sample, layout in iter_predictions(make_prediction, pairs)
        ]
        code_sets = [get_error_and_warning_codes(report) - {"values-negative"} for report in reports]
        fix_count = sum(any("--allow renormalise" in finding.hint for finding in report.findings) for report in reports)
        print_row(case_name, *format_detections(code_sets), fix_count)
        all_code_sets += code_sets
    print(f"\nCaught: {format_true_count(all_code_sets)}.")

    def find_false_positives(case_name, pair_name, sample, layout):
        return get_error_and_warning_codes(check_saved_sample(sample, layout))

    print_false_positive_table(f"Honest files, {title}", case_module.VALID_SCALE_CASES, pairs, find_false_positives)


def make_stage_checker(pairs):
    """Return a function that lists the warnings of a sample. Each released stage is summarized once."""
    summaries = {}
    for name, pair in pairs.items():
        contract = make_contract_for_sample(pair.later)
        summaries[name] = load_stage_summary(pair.released.to_anndata(), contract, lambda: None)

    def list_codes(pair_name, sample):
        contract = make_contract_for_sample(sample)
        result = validate_input(sample.to_anndata(), contract, stage_summaries=[summaries[pair_name]])
        return get_error_and_warning_codes(result.report)

    return list_codes


def print_stage_tables(title, case_module, pairs):
    list_codes = make_stage_checker(pairs)
    print_table_header(f"Corrupted files beside a released stage, {title}", "File", "Suspect", "Codes", "Missed")
    all_code_sets = []
    for case_name, make_prediction in case_module.CORRUPTED_STAGE_CASES.items():
        codes_by_pair = {
            name: list_codes(name, sample) for name, _, sample, _ in iter_predictions(make_prediction, pairs)
        }
        missed_pairs = "; ".join(name for name, codes in codes_by_pair.items() if not codes)
        print_row(case_name, *format_detections(list(codes_by_pair.values())), missed_pairs)
        all_code_sets += codes_by_pair.values()
    print(f"\nSuspect: {format_true_count(all_code_sets)}.")

    def find_false_positives(case_name, pair_name, sample, layout):
        allowed_codes = SMOOTHING_CODES if case_name in case_module.SMOOTHED_CASE_NAMES else set()
        return list_codes(pair_name, sample) - allowed_codes

    valid_title = f"Valid files beside a released stage, {title}"
    print_false_positive_table(valid_title, case_module.VALID_STAGE_CASES, pairs, find_false_positives)


def score_defect(inject_defect, replicates, scorers):
    for name, replicate in replicates.items():
        if sample := inject_defect(replicate, np.random.default_rng(0)):
            yield name, scorers[name].score(sample.to_anndata(), why=True)


def print_attribution_table(title, defects, pairs):
    """Split each later stage into a target and a replicate, and inject the defects into the replicate."""
    splits = {name: split_later_stage(pair) for name, pair in pairs.items()}
    scorers = {name: make_pair_scorer(pair) for name, (pair, _) in splits.items()}
    replicates = {name: replicate for name, (_, replicate) in splits.items()}
    baselines = {name: scorers[name].score(replicate.to_anndata(), why=True) for name, replicate in replicates.items()}
    print_table_header(
        f"Planted defects, {title}", "Defect", "Cause", "Points lost (median)", "Named first", "Named in its place"
    )
    outcomes = []
    for defect_name, (expected_cause, inject_defect) in defects.items():
        scores = dict(score_defect(inject_defect, replicates, scorers))
        top_causes = [score.why[0].cause if score.why else "nothing" for score in scores.values()]
        matches = [cause == expected_cause for cause in top_causes]
        losses = [baselines[name].total - score.total for name, score in scores.items()]
        other_causes = format_frequencies(cause for cause in top_causes if cause != expected_cause)
        print_row(defect_name, expected_cause, f"{np.median(losses):.1f}", format_true_count(matches), other_causes)
        outcomes += zip(matches, losses, strict=True)
    print_attribution_summary(outcomes, baselines.values())


def print_attribution_summary(outcomes, baselines):
    matches = [is_match for is_match, _ in outcomes]
    significant_matches = [is_match for is_match, loss in outcomes if loss > MIN_SIGNIFICANT_GAIN]
    max_baseline_gain = max((entry.points for score in baselines for entry in score.why), default=0)
    print(
        f"\nNamed first: {format_true_count(matches)}, and {sum(significant_matches)} of the "
        f"{len(significant_matches)} that cost over {MIN_SIGNIFICANT_GAIN} points. "
        f"A sound second sample gains at most {max_baseline_gain:.1f}."
    )


SECTIONS = {
    "scale": lambda: print_scale_tables("tuned", tuning_cases, load_tuning_pairs()),
    "scale-held-out": lambda: print_scale_tables("held out", held_out_scale, load_all_pairs()),
    "scale-hints": print_scale_hint_table,
    "stages": lambda: print_stage_tables("first family", tuning_cases, load_stage_pairs()),
    "stages-second": lambda: print_stage_tables("second family", held_out_stages, load_stage_pairs()),
    "stages-handling": lambda: print_stage_tables("third family", handling, load_stage_pairs()),
    "true-stages": print_true_stage_table,
    "copies": print_duplicate_tables,
    "leads": lambda: print_lead_table(
        load_distinct_target_pairs() | {"simulated": simulate_stage_pair(cell_count=4000)}
    ),
    "sampling": print_sampling_tables,
    "audit": print_false_alarm_table,
    "audit-resolution": print_resolution_table,
    "calibration": print_calibration_tables,
    "why": lambda: print_attribution_table("tuned", DEFECTS, load_distinct_target_pairs()),
    "why-held-out": lambda: print_attribution_table("held out", held_out_defects.DEFECTS, load_distinct_target_pairs()),
    "advice": lambda: print_advice_table(load_distinct_target_pairs()),
}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
