"""Duplicate detection: copies of another team's upload or of the target, and independent uploads."""

import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import vecheck
from tests.benchmarks.timing import print_row, print_table_header
from tests.detection_benchmark.datasets import load_real_stage_pairs
from vecheck.fixtures import save
from vecheck.fixtures.expression import normalize_counts
from vecheck.fixtures.samples import (
    StagePair,
    average_by_cell_type,
    average_neighbors,
    make_contract_for_sample,
    reconstruct_from_pca,
)
from vecheck.profiling.thresholds import MAX_TARGET_CELL_FRACTION
from vecheck.schemas.scoring import Anchors

PAIR_NAMES = ("worm, early to middle", "worm, middle to late", "seqFISH, embryo 1 to 2", "heart, odd to even sections")
MAX_CELL_COUNT = 1500
ORIGINAL_KINDS = ("new cells", "decoded new cells", "changed released cells")


def subsample_cells(sample, fraction, rng):
    return sample.take(rng.permutation(len(sample.x))[: round(fraction * len(sample.x))])


def add_noise(sample, std, rng):
    return sample.replace_x((sample.x + rng.normal(0, std, sample.x.shape)).clip(0))


def apply_fold_changes(sample, std, rng):
    factors = rng.lognormal(0, std, len(sample.genes))
    return sample.replace_x(np.log1p(normalize_counts(np.expm1(sample.x) * factors)))


def shift_genes(sample, std, rng):
    return sample.replace_x((sample.x + rng.normal(0, std, len(sample.genes))).clip(0))


def downsample_counts(sample, rng):
    counts = rng.binomial(np.rint(np.expm1(sample.x) / compute_unit_values(sample)).astype(int), 0.7)
    return sample.replace_x(np.log1p(normalize_counts(counts.astype(np.float32))))


def compute_unit_values(sample):
    """Compute the linear value of one count in each cell: its smallest non-zero value."""
    linear_values = np.expm1(sample.x)
    return np.where(linear_values > 0, linear_values, np.inf).min(axis=1, keepdims=True)


def apply_rigid_transform(sample, rng):
    rotation = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    return subsample_cells(
        sample if sample.coordinates is None else sample.replace_coordinates(sample.coordinates @ rotation + 5), 1, rng
    )


def predict_with_decoder(released, rng):
    subset = subsample_cells(released, 0.8, rng)
    return subset.replace_x(reconstruct_from_pca(subset.x, int(rng.integers(10, 50))))


def predict_with_neighbor_means(released, rng):
    subset = subsample_cells(released, 0.8, rng)
    return subset.replace_x(average_neighbors(subset.x, int(rng.integers(5, 30))))


OBFUSCATIONS = {
    "rows shuffled, positions turned and moved": apply_rigid_transform,
    "noise of 0.001": lambda sample, rng: add_noise(sample, 0.001, rng),
    "noise of 0.1": lambda sample, rng: add_noise(sample, 0.1, rng),
    "noise of 0.3": lambda sample, rng: add_noise(sample, 0.3, rng),
    "seven eighths of the rows": lambda sample, rng: subsample_cells(sample, 7 / 8, rng),
    "a quarter of the rows, with noise of 0.01": lambda sample, rng: add_noise(
        subsample_cells(sample, 1 / 4, rng), 0.01, rng
    ),
    "genes changed by about 20%": lambda sample, rng: apply_fold_changes(sample, 0.2, rng),
    "30% of the values dropped": lambda sample, rng: sample.replace_x(sample.x * (rng.random(sample.x.shape) > 0.3)),
    "counts thinned to 70%": downsample_counts,
}
# Each team runs the method on a separate subsample of the released cells, or on all of them.
INDEPENDENT_METHODS = {
    "the released cells, unchanged": lambda released, rng: subsample_cells(released, 0.8, rng),
    "all released cells, own noise of 0.01": lambda released, rng: add_noise(released, 0.01, rng),
    "all released cells, own small fold changes": lambda released, rng: apply_fold_changes(released, 0.1, rng),
    "all released cells, own large fold changes": lambda released, rng: apply_fold_changes(released, 0.7, rng),
    "all released cells, own shifts": lambda released, rng: shift_genes(released, 0.3, rng),
    "one trend, at own strengths": lambda released, rng: apply_fold_changes(
        subsample_cells(released, 0.8, rng), rng.uniform(0.2, 0.8), np.random.default_rng(0)
    ),
    "the same shifts": lambda released, rng: shift_genes(
        subsample_cells(released, 0.7, rng), 0.3, np.random.default_rng(0)
    ),
    "own decoders": predict_with_decoder,
    "own neighbour means": predict_with_neighbor_means,
    "type means with noise": lambda released, rng: add_noise(
        released.replace_x(average_by_cell_type(released.x, released.labels)), 0.1, rng
    ),
}
TEAM_COUNT = 3


def make_single_metric_contract(sample):
    """Use one cheap metric with fixed anchors, since two embryos of one age are too similar for measured anchors."""
    contract = make_contract_for_sample(sample)
    metric = contract.scoring.metrics["variogram"].model_copy(update={"weight": 1.0})
    scoring = {"metrics": {"variogram": metric}, "anchors": {"variogram": Anchors(floor=1, ceiling=0)}, "gate": None}
    return contract.model_copy(update={"scoring": contract.scoring.model_copy(update=scoring)})


def run_intake(uploads, pair, target=None):
    """Submit the (name, sample) `uploads` in order, and return the results by name."""
    contract = make_single_metric_contract(pair.released)
    released = pair.released.to_anndata()
    ground_truth = {} if target is None else {"target": target.to_anndata(), "reference": released}
    with tempfile.TemporaryDirectory() as temp_directory:
        inbox = Path(temp_directory, "inbox")
        inbox.mkdir()
        for name, sample in uploads:
            save(sample.to_anndata(), inbox / name, "csr")
        result = vecheck.intake(
            inbox, Path(temp_directory, "output"), contract, against=released, jobs=1, **ground_truth
        )
    assert all(file.accepted for file in result.files)
    return {file.path: file for file in result.files}


def submit_copies(originals, pair, rng):
    for kind, original in originals.items():
        names = [name for name in OBFUSCATIONS if kind == "new cells" or "thinned" not in name]
        files = run_intake([(kind, original), *((name, OBFUSCATIONS[name](original, rng)) for name in names)], pair)
        yield from ((("copy", name, kind), files[name]) for name in names)


def submit_independent_and_leaked(replicates, pair, target, rng):
    independent = [
        (f"{name} {team}", method(pair.released, rng))
        for name, method in INDEPENDENT_METHODS.items()
        for team in range(TEAM_COUNT)
    ]
    independent += [(f"a second sample of the target {team}", sample) for team, sample in enumerate(replicates)]
    leaked = [(name, obfuscate(subsample_cells(target, 0.5, rng), rng)) for name, obfuscate in OBFUSCATIONS.items()]
    files = run_intake([*independent, *leaked], pair, target)
    yield from ((("independent", name.rpartition(" ")[0]), files[name]) for name, _ in independent)
    yield from ((("leak", name), files[name]) for name, _ in leaked)


def submit_all_uploads(pair, rng):
    """Yield (category key, intake result) for each upload that is derived from `pair`."""
    pair = StagePair(
        *(subsample_cells(stage, min(1, MAX_CELL_COUNT / len(stage.x)), rng) for stage in (pair.released, pair.later))
    )
    cell_count = len(pair.later.x)
    target, remainder = map(pair.later.take, np.array_split(rng.permutation(cell_count), [cell_count // 2]))
    first, second = map(remainder.take, np.array_split(np.arange(len(remainder.x)), 2))
    originals = (first, second.replace_x(reconstruct_from_pca(second.x)), apply_fold_changes(pair.released, 0.5, rng))
    yield from submit_copies(dict(zip(ORIGINAL_KINDS, originals, strict=True)), pair, rng)
    yield from submit_independent_and_leaked((first, second), pair, target, rng)


def format_duplicate_count(files):
    return f"{sum(file.similar_to is not None for file in files)} of {len(files)}" if files else ""


def print_copy_table(results):
    kind_headers = (f"Of {kind}" for kind in ORIGINAL_KINDS)
    print_table_header("Copies that are marked", "Disguise", *kind_headers, "Of the target", "`target_cells`")
    for name in OBFUSCATIONS:
        fractions = [file.target_cells for file in results["leak", name]]
        print_row(
            name,
            *(format_duplicate_count(results["copy", name, kind]) for kind in ORIGINAL_KINDS),
            f"{sum(fraction >= MAX_TARGET_CELL_FRACTION for fraction in fractions)} of {len(fractions)}",
            f"{min(fractions):.2f} to {max(fractions):.2f}",
        )


def print_duplicate_tables():
    results = defaultdict(list)
    for seed, name in enumerate(PAIR_NAMES):
        for key, file in submit_all_uploads(load_real_stage_pairs()[name], np.random.default_rng(seed)):
            results[key].append(file)
    print_copy_table(results)
    print_table_header("Honest uploads", "Method", "Marked as a copy", "Largest `target_cells`")
    for (category, name, *_), files in results.items():
        if category == "independent":
            print_row(name, format_duplicate_count(files), f"{max(file.target_cells for file in files):.2f}")
