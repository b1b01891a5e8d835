"""False alarms on many pairs of true samples: every data set, in both directions, on several panels and depths."""

from itertools import permutations

import numpy as np

from tests.benchmarks.timing import print_row, print_table_header
from tests.detection_benchmark.datasets import get_error_and_warning_codes
from tests.detection_benchmark.fourth_family import models
from tests.detection_benchmark.fourth_family.datasets import (
    build_anndata,
    build_pair,
    create_rng,
    normalize_counts,
    read_shared_file,
    recover_counts,
)
from vecheck.fixtures.samples import Sample, make_contract_for_sample
from vecheck.pipeline.stage_summaries import load_stage_summary
from vecheck.pipeline.validate import validate_input

MODELS_PER_PAIR = 4  # in addition to the true sample


def select_columns(counts, panel):
    """Return the columns of `panel`, which is "all" or a gene count with "variable", "detected" or "random"."""
    if panel == "all":
        return np.arange(counts.shape[1])
    gene_count, criterion = panel.split()
    scores = {
        "variable": lambda: normalize_counts(counts.toarray()).var(axis=0),
        "detected": lambda: counts.getnnz(axis=0),
        "random": lambda: create_rng(panel).random(counts.shape[1]),
    }[criterion]()
    return np.sort(np.argsort(-scores, kind="stable")[: int(gene_count)])


def generate_ordered_pairs(name, adata, counts, labels, groups, panels=("all",), positions=None):
    """Yield every ordered pair of the row masks in `groups`, on each of `panels`."""
    for panel in panels:
        columns = select_columns(counts, panel)
        for first, second in permutations(groups, 2):
            pair_name = f"{name}, {first} to {second}, {panel} genes"
            genes = adata.var_names[columns]
            yield build_pair(pair_name, genes, counts[:, columns], labels, groups[first], groups[second], positions)


def generate_worm_pairs():
    adata = read_shared_file("real/worm.h5ad")
    counts, labels, minutes = recover_counts(adata.X), adata.obs["celltype"], adata.obs["stage"].to_numpy(float)
    groups = {"early": minutes <= 330, "middle": (minutes > 330) & (minutes <= 450), "late": minutes > 450}
    panels = ("300 variable", "500 variable", "1000 detected", "2000 variable", "3000 random", "all")
    yield from generate_ordered_pairs("worm", adata, counts, labels, groups, panels)
    groups = {"under 400": minutes < 400, "400 to 560": (minutes >= 400) & (minutes < 560), "over 560": minutes >= 560}
    yield from generate_ordered_pairs("worm", adata, counts, labels, groups, ("400 detected", "1000 variable"))


def generate_spatial_pairs():
    adata = read_shared_file("real/seqfish.h5ad")
    positions = np.column_stack([adata.obsm["spatial"], create_rng("z").normal(0, 0.02, adata.n_obs)])
    groups = {name: adata.obs["embryo"] == name for name in "123"}
    counts = recover_counts(adata.X)
    yield from generate_ordered_pairs("seqFISH", adata, counts, adata.obs["celltype"], groups, positions=positions)
    adata = read_shared_file("real/heart_spots.h5ad")
    counts, labels = recover_counts(adata.X), adata.obs["celltype"]
    sections = np.array([int(section[0]) for section in adata.obs["section"]])
    groups = {"odd": sections % 2 == 1, "even": sections % 2 == 0}
    yield from generate_ordered_pairs("heart", adata, counts, labels, groups, ("500 random",), adata.obsm["spatial_3D"])
    groups = {"front": sections <= 5, "back": sections > 5}
    yield from generate_ordered_pairs("heart", adata, counts, labels, groups, ("300 variable", "all"))


def generate_other_pairs():
    adata = read_shared_file("real/thp1_knockouts.h5ad")
    groups = {name: adata.obs["replicate"] == name for name in ("rep_1", "rep_2", "rep_3")}
    counts = recover_counts(adata.X, adata.obs["n_counts"])
    yield from generate_ordered_pairs("THP-1", adata, counts, adata.obs["celltype"], groups)
    adata = read_shared_file("corpus/derived/miloDE_mouse_embryo_E8.5_log2.h5ad")
    counts, labels, is_injected = adata.layers["raw"].tocsr(), adata.obs["cell_type"], adata.obs["tomato"]
    groups = {name: adata.obs["stage_mapped"] == name for name in ("E8.0", "E8.25", "E8.5")}
    yield from generate_ordered_pairs("chimera", adata, counts, labels, groups)
    yield from generate_ordered_pairs("chimera", adata, counts, labels, {"host": ~is_injected, "injected": is_injected})
    adata = read_shared_file("corpus/public/moscot_temporal.h5ad")
    groups = {f"day {day}": adata.obs["day"] == day for day in (10, 11)}
    yield from generate_ordered_pairs("reprogramming", adata, recover_counts(adata.X), adata.obs["cell_type"], groups)
    adata = read_shared_file("corpus/public/scirpy_wu2020_200.h5ad")
    groups = {name: adata.obs["source"] == name for name in ("Tumor", "NAT")}
    yield from generate_ordered_pairs("T cells", adata, adata.X.tocsr(), adata.obs["source"], groups)
    adata = read_shared_file("corpus/public/scanpy_pbmc68k_reduced.h5ad").raw.to_adata()
    groups = {"first": np.arange(adata.n_obs) < 350, "second": np.arange(adata.n_obs) >= 350}
    yield from generate_ordered_pairs("blood", adata, recover_counts(adata.X), adata.obs["bulk_labels"], groups)
    adata = read_shared_file("real/saver.h5ad")
    groups = {"odd": np.arange(adata.n_obs) % 2 == 1, "even": np.arange(adata.n_obs) % 2 == 0}
    counts = recover_counts(adata.layers["measured"])
    yield from generate_ordered_pairs("cortex", adata, counts, np.full(adata.n_obs, "cortex"), groups)


def generate_pairs():
    yield from generate_worm_pairs()
    yield from generate_spatial_pairs()
    yield from generate_other_pairs()


def sample_100_cells(pair, rng):
    return pair.later.select_rows(rng.permutation(len(pair.later.counts))[:100])


def thin_counts(pair, rng):
    return pair.later._replace(counts=models.resample_counts(pair.later.counts, 0.7, rng))


def generate_predictions(pair):
    """Yield the name and the stage of the true sample, and of `MODELS_PER_PAIR` random sound models."""
    yield "copy_later_stage", pair.later
    candidates = {name: model for name, model in models.MODELS.items() if not name.startswith(("copy", "sort"))}
    candidates |= {model.__name__: model for model in (sample_100_cells, thin_counts)}
    for name in create_rng(pair.name).choice(list(candidates), MODELS_PER_PAIR, replace=False):
        yield str(name), candidates[name](pair, create_rng(pair.name, name))


def list_false_alarms(pair):
    """Return the name and the error and warning codes of each prediction of `pair`."""
    genes = tuple(pair.genes)
    contract = make_contract_for_sample(Sample(None, None, None, genes, pair.released.positions))
    released = build_anndata(normalize_counts(pair.released.counts), pair.released.positions, genes)
    released.obs["celltype"] = pair.released.labels
    summary = load_stage_summary(released, contract, lambda: None)
    results = []
    for name, stage in generate_predictions(pair):
        prediction = build_anndata(normalize_counts(stage.counts), stage.positions, genes)
        report = validate_input(prediction, contract, stage_summaries=[summary]).report
        results.append((name, get_error_and_warning_codes(report)))
    return results


def print_true_stage_table():
    print_table_header("False alarms on true samples and sound models", "Pair", "File", "Codes")
    results = [(pair.name, name, codes) for pair in generate_pairs() for name, codes in list_false_alarms(pair)]
    for pair_name, name, codes in results:
        if codes:
            print_row(pair_name, name, " ".join(sorted(codes)))
    print(f"\nValid: {sum(not codes for *_, codes in results)} of {len(results)}.")
