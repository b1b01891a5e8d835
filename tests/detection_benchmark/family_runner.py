"""Check every case of a test family and print the results as Markdown."""

import argparse
import contextlib
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

import vecheck
from tests.detection_benchmark.fourth_family.datasets import Pair, Stage, build_anndata, create_rng, normalize_counts
from tests.support import write_contract
from vecheck.fixtures import save

# A mistake that changes the matrix by less than this fraction of its Frobenius norm is not a case for that data set.
MIN_RELATIVE_CHANGE = 0.15

type Mistake = Callable[[np.ndarray, np.random.Generator], np.ndarray]
type Model = Callable[[Pair, np.random.Generator], Stage]


class Family(NamedTuple):
    """The data sets of a test family, and its mistakes and sound models by kind."""

    generate_pairs: Callable[[], Iterable[Pair]]
    expression_mistakes: dict[str, Mistake]
    position_mistakes: dict[str, Mistake]
    models: dict[str, Model]
    spatial_models: dict[str, Model]
    baseline_model: Model


class FunctionRegistry(dict):
    """Mistakes by function name."""

    def register(self, function):
        self[function.__name__] = function
        return function


class Case(NamedTuple):
    kind: str
    is_mistake: bool
    x: np.ndarray
    positions: np.ndarray | None


class Result(NamedTuple):
    dataset: str
    kind: str
    is_mistake: bool
    verdict: str
    codes: list[str]


def generate_cases(family, pair):
    """Yield the cases of `pair`. Each mistake corrupts, at random, the true later stage or `family.baseline_model`."""
    is_spatial = pair.later.positions is not None
    for kind, predict_stage in (family.models | (family.spatial_models if is_spatial else {})).items():
        stage = predict_stage(pair, create_rng(pair.name, kind))
        yield Case(kind, False, normalize_counts(stage.counts), stage.positions)
    stages = (pair.later, family.baseline_model(pair, create_rng(pair.name, family.baseline_model.__name__)))
    baselines = [(normalize_counts(stage.counts), stage.positions) for stage in stages]
    for kind, corrupt_array in (family.expression_mistakes | (family.position_mistakes if is_spatial else {})).items():
        rng = create_rng(pair.name, kind)
        x, positions = baselines[rng.integers(len(baselines))]
        if kind in family.position_mistakes:
            yield Case(kind, True, x, corrupt_array(positions.copy(), rng))
            continue
        corrupted = corrupt_array(x.copy(), rng)
        if np.linalg.norm(corrupted - x) >= MIN_RELATIVE_CHANGE * np.linalg.norm(x):
            yield Case(kind, True, corrupted, positions)
        else:
            print(f"{pair.name}: omitted {kind}, relative change below {MIN_RELATIVE_CHANGE}", file=sys.stderr)


def validate_case(pair, case):
    name = f"{pair.name}/{case.kind}"
    assert case.x.shape[1:] == (len(pair.genes),), f"{name}: X has shape {case.x.shape}"
    assert len(case.x) > 0, f"{name}: X has no rows"
    assert np.isfinite(case.x).all(), f"{name}: X is not finite"
    assert case.x.min() >= 0, f"{name}: X has minimum {case.x.min()}"
    if pair.later.positions is not None:
        assert case.positions.shape == (len(case.x), 3), f"{name}: positions have shape {case.positions.shape}"
        assert np.isfinite(case.positions).all(), f"{name}: positions are not finite"


def check_pair(family, pair):
    released = pair.released
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        board = "T1:val" if released.positions is None else "T2:heart:val_extrap"
        contract_path = write_contract(pair.genes, board).resolve()
        released_path = contract_path.with_name("released.h5ad")
        adata = build_anndata(normalize_counts(released.counts), released.positions, pair.genes)
        adata.obs["celltype"] = released.labels
        save(adata, released_path)
        results = []
        for case in generate_cases(family, pair):
            validate_case(pair, case)
            prediction = build_anndata(case.x, case.positions, pair.genes)
            report = vecheck.check(prediction, str(contract_path), against=str(released_path))
            codes = sorted({finding.code for finding in report.findings if finding.severity != "note"})
            results.append(Result(pair.name, case.kind, case.is_mistake, report.verdict, codes))
    return results


def count_suspect(results):
    return sum(result.verdict == "suspect" for result in results)


def print_kind_table(title, results):
    print(f"## {title}\n\n| Kind | Suspect / cases | Warning codes |\n|---|---|---|")
    for kind in dict.fromkeys(result.kind for result in results):
        group = [result for result in results if result.kind == kind]
        code_counts = Counter(code for result in group for code in result.codes)
        codes = ", ".join(f"`{code}` ({count})" for code, count in code_counts.most_common())
        print(f"| {kind} | {count_suspect(group)} / {len(group)} | {codes} |")
    print()


def print_results(results):
    mistakes = [result for result in results if result.is_mistake]
    models = [result for result in results if not result.is_mistake]
    print_kind_table("Mistakes", mistakes)
    print_kind_table("Sound models", models)
    print("## By data set\n\n| Data set | Misses | False alarms | Invalid or unchecked |\n|---|---|---|---|")
    for dataset in dict.fromkeys(result.dataset for result in results):
        groups = (
            [result for result in mistakes if result.verdict == "valid"],
            [result for result in models if result.verdict == "suspect"],
            [result for result in results if result.verdict not in ("valid", "suspect")],
        )
        columns = [", ".join(result.kind for result in group if result.dataset == dataset) for group in groups]
        print(f"| {dataset} | {' | '.join(columns)} |")
    print()
    for title, group in (("Detection rate", mistakes), ("False alarm rate", models)):
        print(f"- {title}: {count_suspect(group)} / {len(group)} ({count_suspect(group) / len(group):.1%})")
    print("\nThe labels are model-labelled.")


def run_family(family):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="generate and validate the cases without checking them")
    arguments = parser.parse_args()
    results = []
    for pair in family.generate_pairs():
        print(f"{pair.name}: released {pair.released.counts.shape}, later {pair.later.counts.shape}", file=sys.stderr)
        if not arguments.dry_run:
            results += check_pair(family, pair)
            continue
        case_counts = Counter()
        for case in generate_cases(family, pair):
            validate_case(pair, case)
            case_counts[case.is_mistake] += 1
        print(f"{pair.name}: {case_counts[True]} mistakes, {case_counts[False]} sound predictions", flush=True)
    if results:
        print_results(results)
