"""The points that `build_submission` gains by calibration and by filling genes, on held-out data and models.

Calibration was tuned on the worm's first two stages, seqFISH embryos 1 and 2 and `Embryo`, with 8, 30 and 100 principal
components, means of 15 neighbors, equal-weight midpoints, cell type means and global shifts. The first two pairs here
are other stages of those data sets. The other four, and all the models, were not used.
"""

import logging
import warnings
from typing import NamedTuple

import numpy as np
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from sklearn.neural_network import MLPRegressor

import vecheck
from tests.benchmarks.timing import print_row, print_table_header
from tests.detection_benchmark.datasets import load_real_stage_pairs, make_pair_scorer, read_real_dataset
from tests.detection_benchmark.held_out.simulation import simulate_lineage_stage_pair
from tests.support import SHARED_DATA_DIRECTORY
from vecheck.fixtures.samples import (
    StagePair,
    average_by_cell_type,
    average_neighbors,
    convert_to_sample,
    make_contract_for_sample,
    reconstruct_from_pca,
    split_later_stage,
)

MAX_CELL_COUNT = 1600
SMOOTHNESS_CODES = {"released-zeros", "released-spread"}


def load_knockout_pair():
    adata = read_real_dataset("thp1_knockouts")
    adata.obs["celltype"] = "THP-1"
    masks = (adata.obs["target"] == "non-targeting", adata.obs["target"].isin(["IFNGR1", "IFNGR2", "JAK2", "STAT1"]))
    return StagePair(*(convert_to_sample(adata[mask]) for mask in masks))


def load_held_out_pairs():
    pairs = {}
    if SHARED_DATA_DIRECTORY.is_dir():
        names = ("worm, middle to late", "seqFISH, embryo 2 to 3", "heart, odd to even sections")
        pairs = {name: load_real_stage_pairs()[name] for name in names} | {"THP-1 knockouts": load_knockout_pair()}
    pairs["second simulator, 600 genes"] = simulate_lineage_stage_pair()
    pairs["second simulator, 2,000 genes"] = simulate_lineage_stage_pair(2000, 1200, seed=1)
    rng = np.random.default_rng(0)

    def limit_cells(sample):
        return sample.take(rng.permutation(len(sample.x))[:MAX_CELL_COUNT])

    return {name: StagePair(limit_cells(pair.released), limit_cells(pair.later)) for name, pair in pairs.items()}


def log_normalize(linear_values):
    return np.log1p(1e4 * linear_values / np.maximum(linear_values.sum(axis=1, keepdims=True), 1e-9))


def decode_with_mlp(released, replicate):
    training_x = np.vstack([released.x, replicate.x])
    means = training_x.mean(axis=0)
    latent = PCA(12, whiten=True, random_state=0).fit_transform(training_x)
    decoder = MLPRegressor(hidden_layer_sizes=(64,), learning_rate_init=0.01, max_iter=20, random_state=0)
    decoder.fit(latent, training_x - means)
    return replicate.replace_x((decoder.predict(latent[len(released.x) :]) + means).clip(0))


def interpolate_to_nearest_cell(released, replicate):
    pca = PCA(15, random_state=0).fit(released.x)
    rows = NearestNeighbors(n_neighbors=1).fit(pca.transform(released.x)).kneighbors(pca.transform(replicate.x))[1]
    return replicate.replace_x(0.6 * replicate.x + 0.4 * released.x[rows[:, 0]])


def shift_each_cell_type(released, replicate):
    """Move each cell type 80% of the way to its later mean. A rare type takes the shift of all cells."""
    shifts = np.tile(replicate.x.mean(axis=0) - released.x.mean(axis=0), (len(released.x), 1))
    type_means = average_by_cell_type(released.x, released.labels)
    for label in set(released.labels):
        rows, later_rows = released.labels == label, replicate.labels == label
        if min(rows.sum(), later_rows.sum()) >= 30:
            shifts[rows] = replicate.x[later_rows].mean(axis=0) - type_means[rows]
    return released.replace_x((released.x + 0.8 * shifts).clip(0))


def decode_shifted_latent(released, replicate):
    pca = PCA(15, random_state=0).fit(np.vstack([released.x, replicate.x]))
    latent = pca.transform(released.x)
    latent += 0.7 * (pca.transform(replicate.x).mean(axis=0) - latent.mean(axis=0))
    return released.replace_x(pca.inverse_transform(latent).clip(0))


def sample_poisson_counts(_, replicate):
    rates = average_neighbors(replicate.counts, 5, PCA(15, random_state=0).fit_transform(replicate.x))
    return replicate.replace_x(log_normalize(np.random.default_rng(0).poisson(rates)))


def apply_true_fold_changes(released, replicate):
    later_means, means = (np.expm1(sample.x).mean(axis=0) + 1 for sample in (replicate, released))
    return released.replace_x(log_normalize(np.expm1(released.x) * later_means / means))


# Each model receives the released stage and a half of the later stage that is not in the target.
SMOOTH_MODELS = {
    "PCA decoder, 50 components": lambda _, replicate: replicate.replace_x(reconstruct_from_pca(replicate.x, 50)),
    "PCA decoder of a latent shift": decode_shifted_latent,
    "MLP decoder": decode_with_mlp,
    "Means of 6 neighbours": lambda _, replicate: replicate.replace_x(average_neighbors(replicate.x, 6)),
    "Means of 30 neighbours": lambda _, replicate: replicate.replace_x(average_neighbors(replicate.x, 30)),
    "Weighted midpoints": interpolate_to_nearest_cell,
    "Clipped shift of each type": shift_each_cell_type,
}
MEASURED_MODELS = {
    "Later cells": lambda _, replicate: replicate,
    "Released cells": lambda released, _: released,
    "Poisson counts": sample_poisson_counts,
    "Fold changes": apply_true_fold_changes,
}


class Outcome(NamedTuple):
    gain: float
    is_changed: bool
    codes: set[str]  # of the result's findings about scale, zeros or spread
    max_mean_error: float
    rank_auc: float
    library_size: float


def compute_rank_auc(x, calibrated):
    """Return the probability that a cell in which a gene is detected was ranked above one in which it is not."""
    rng = np.random.default_rng(0)
    first, second, genes = (rng.integers(size, size=200_000) for size in (len(x), len(x), x.shape[1]))
    is_pair = (calibrated[first, genes] > 0) & (calibrated[second, genes] == 0)
    return (np.sign(x[first, genes] - x[second, genes])[is_pair].mean() + 1) / 2


def measure_calibration(prediction, released, scorer):
    contract = make_contract_for_sample(prediction)
    adata = vecheck.build_submission(prediction.to_anndata(), contract, against=released, calibrate=True)
    calibrated = adata.to_df().to_numpy()
    codes = vecheck.check(adata, contract, against=released).codes
    is_changed = not np.array_equal(calibrated, prediction.x)
    return Outcome(
        scorer.score(adata).total - scorer.score(prediction.to_anndata()).total if is_changed else 0,
        is_changed,
        {code for code in codes if code in SMOOTHNESS_CODES or code.startswith("scale-")},
        np.abs(calibrated.mean(axis=0) - prediction.x.mean(axis=0)).max(),
        compute_rank_auc(prediction.x, calibrated),
        np.median(np.expm1(calibrated).sum(axis=1)),
    )


def measure_filling(replicate, released, scorer):
    """Score the most variable tenth of the genes, filled from the nearest and from random released cells."""
    genes = np.argsort(-replicate.x.var(axis=0))[: len(replicate.genes) // 10]
    contract = make_contract_for_sample(replicate)
    nearest = vecheck.build_submission(replicate.to_anndata()[:, genes], contract, against=released)
    x = released.X[np.random.default_rng(0).integers(released.n_obs, size=len(replicate.x))]
    x[:, genes] = replicate.x[:, genes]
    return [f"{scorer.score(adata).total:.1f}" for adata in (nearest, replicate.replace_x(x).to_anndata())]


def print_calibration_summary(smooth, measured):
    gains = [outcome.gain for outcome in smooth]
    aucs = [outcome.rank_auc for outcome in smooth]
    sizes = [outcome.library_size for outcome in smooth if outcome.is_changed]
    print(
        f"\n{len(smooth)} smooth predictions: median gain {np.median(gains):.1f} (target: 9), "
        f"from {min(gains):.1f} (target: -1) to {max(gains):.1f}. "
        f"Results with a finding about scale, zeros or spread: {sum(bool(outcome.codes) for outcome in smooth)}. "
        f"Measured predictions left alone: {sum(not outcome.is_changed for outcome in measured)} of {len(measured)}. "
        f"Largest change of a gene mean: {max(outcome.max_mean_error for outcome in smooth):.0e}. "
        f"AUC of the model's ranking for detection: median {np.median(aucs):.2f}, lowest {min(aucs):.2f}. "
        f"Median library sizes: {min(sizes):,.0f} to {max(sizes):,.0f}."
    )


def format_outcome(outcome):
    return " ".join([f"{outcome.gain:.1f}" if outcome.is_changed else "left alone", *sorted(outcome.codes)])


def print_calibration_tables():
    logging.getLogger("vecheck").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", UserWarning)  # the findings are in the table
    models = SMOOTH_MODELS | MEASURED_MODELS
    print_table_header("Points gained by calibration, held out", "Data", *models)
    smooth, measured, filling_rows = [], [], []
    for name, full_pair in load_held_out_pairs().items():
        pair, replicate = split_later_stage(full_pair)
        scorer = make_pair_scorer(pair)  # with subsample=1
        released = pair.released.to_anndata()
        outcomes = [measure_calibration(model(pair.released, replicate), released, scorer) for model in models.values()]
        print_row(name, *map(format_outcome, outcomes))
        smooth += outcomes[: len(SMOOTH_MODELS)]
        measured += outcomes[len(SMOOTH_MODELS) :]
        filling_rows.append((name, *measure_filling(replicate, released, scorer)))
    print_calibration_summary(smooth, measured)
    print_table_header("Totals with a tenth of the genes predicted", "Data", "Nearest released cell", "Random cell")
    for row in filling_rows:
        print_row(*row)
