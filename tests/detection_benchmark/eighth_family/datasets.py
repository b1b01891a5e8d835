"""Pairs of a released stage and a later stage. All counts are measured; ../download.py fetches five data sets.

Those five are not time courses: a condition, a donor or a change of composition represents the later stage.
"""

from collections.abc import Iterator

import anndata
import numpy as np
import pandas as pd

from tests.detection_benchmark.fourth_family.datasets import (
    Pair,
    build_pair,
    create_rng,
    normalize_counts,
    read_shared_file,
    recover_counts,
)
from tests.detection_benchmark.seventh_family.models import assign_clusters
from tests.detection_benchmark.sixth_family.datasets import select_variable_columns
from tests.support import REPOSITORY_ROOT, SHARED_DATA_DIRECTORY

DATASET_DIRECTORY = REPOSITORY_ROOT / ".bench" / "datasets"
DOWNLOAD_COMMAND = ".venv-uv/bin/uv run --no-project tests/detection_benchmark/download.py"


def read_downloaded_file(name):
    path = DATASET_DIRECTORY / f"{name}.h5ad"
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. To create it, run in the repository root: {DOWNLOAD_COMMAND}")
    return anndata.read_h5ad(path)


def sample_detected_columns(adata, gene_count, rng):
    """Return the sorted indices of `gene_count` random genes among those detected in at least 3 cells."""
    return np.sort(rng.choice(np.flatnonzero(adata.X.getnnz(axis=0) >= 3), gene_count, replace=False))


def compute_cluster_labels(adata, batches):
    """Return the indices of 7 k-means clusters on 500 variable genes, after centring each of `batches`."""
    x = normalize_counts(adata.X[:, select_variable_columns(adata.X, 500)].toarray())
    for batch in np.unique(batches):
        x[batches == batch] -= x[batches == batch].mean(axis=0)
    return assign_clusters(x, 7)


def split_by_composition(labels, rng):
    """Return a random mask of the later cells, which selects 30% to 70% of each label."""
    unique_labels, codes = np.unique(labels, return_inverse=True)
    return rng.random(len(labels)) < rng.uniform(0.3, 0.7, len(unique_labels))[codes]


def build_panel_pair(name, adata, columns, labels, is_later):
    return build_pair(name, adata.var_names[columns], adata.X[:, columns], labels, ~is_later, is_later)


def load_interferon_pair():
    """Pair control with interferon-stimulated blood cells (Kang et al. 2017), on 3,000 random genes."""
    adata = read_downloaded_file("kang_interferon")
    is_later = (adata.obs["condition"] == "stim").to_numpy()
    columns = sample_detected_columns(adata, 3000, create_rng("interferon", "panel"))
    return build_panel_pair("interferon", adata, columns, compute_cluster_labels(adata, is_later), is_later)


def load_blood_pair():
    """Split 10x Genomics' PBMC 4k, as labelled by Young and Behjati 2020, on 1,200 variable genes."""
    adata = read_downloaded_file("pbmc_4k")
    adata = adata[:, adata.X.getnnz(axis=0) >= 20]
    labels = np.asarray(adata.obs["celltype"], str)
    is_later = split_by_composition(labels, create_rng("pbmc_4k", "split"))
    return build_panel_pair("pbmc_4k", adata, select_variable_columns(adata.X, 1200), labels, is_later)


def load_human_pancreas_pair():
    """Pair human donor 3 with the other three donors (Baron et al. 2016), on 2,500 random genes."""
    adata = read_downloaded_file("baron_human")
    columns = sample_detected_columns(adata, 2500, create_rng("human_pancreas", "panel"))
    return build_panel_pair("human_pancreas", adata, columns, adata.obs["celltype"], adata.obs["donor"] != "human3")


def load_mouse_pancreas_pair():
    """Pair the two mouse samples of Baron et al. 2016, on 1,800 variable genes."""
    adata = read_downloaded_file("baron_mouse")
    columns = select_variable_columns(adata.X, 1800)
    return build_panel_pair("mouse_pancreas", adata, columns, adata.obs["celltype"], adata.obs["donor"] == "mouse2")


def load_targeted_panel_pair():
    """Pair stimulated with control blood cells (Kang et al. 2017), on a panel of 350 variable genes."""
    adata = read_downloaded_file("kang_interferon")
    is_later, columns = (adata.obs["condition"] == "ctrl").to_numpy(), select_variable_columns(adata.X, 350)
    return build_panel_pair("interferon_reversed", adata, columns, compute_cluster_labels(adata, is_later), is_later)


def load_celltypist_pair():
    """Split the 559 sample cells of CellTypist (Domínguez Conde et al. 2022), on 2,000 random genes."""
    adata, rng = read_downloaded_file("celltypist_sample"), create_rng("celltypist")
    labels, columns = compute_cluster_labels(adata, np.zeros(adata.n_obs)), sample_detected_columns(adata, 2000, rng)
    return build_panel_pair("celltypist", adata, columns, labels, split_by_composition(labels, rng))


def load_seqfish_pair():
    """Pair the ectoderm and gut of embryos 1 and 3 (Lohoff et al. 2021), with 7 synthetic z levels."""
    adata = read_shared_file("real/seqfish.h5ad")
    embryos, labels = adata.obs["embryo"], adata.obs["celltype"]
    is_selected = labels.str.contains("brain|Spinal|Neural|ectoderm|Gut")
    z = 0.05 * create_rng("seqfish_ectoderm", "z").integers(7, size=adata.n_obs)
    masks, positions = [is_selected & (embryos == name) for name in "13"], np.column_stack([adata.obsm["spatial"], z])
    return build_pair("seqfish_ectoderm", adata.var_names, recover_counts(adata.X), labels, *masks, positions)


def load_heart_pair():
    """Pair heart sections 1, 4, 6 and 9 with the other five (Asp et al. 2019), on 800 random genes."""
    adata = read_shared_file("real/heart_spots.h5ad")
    is_later = ~adata.obs["section"].astype(str).str[0].isin(list("1469"))
    columns = sample_detected_columns(adata, 800, create_rng("heart_interleaved", "panel"))
    genes, counts, positions = adata.var_names[columns], recover_counts(adata.X)[:, columns], adata.obsm["spatial_3D"]
    return build_pair("heart_interleaved", genes, counts, adata.obs["celltype"], ~is_later, is_later, positions)


def assign_fly_positions(stage, cells, label_order, rng):
    """Give `stage` positions from the table `cells`, so that each label occupies consecutive tissues or part of one."""
    cells = cells.sample(len(stage.counts), random_state=rng).sort_values(["tissue", "x"])
    rows = np.argsort(label_order.get_indexer(stage.labels), kind="stable")
    positions = np.empty((len(rows), 3))
    positions[rows] = cells[["x", "y", "z"]].to_numpy(float)
    return stage._replace(positions=positions)


def build_fly_pair():
    """Assign human donors 1 and 4, then 2 and 3 (Baron et al. 2016), to two fly embryos (Qiu et al. 2024).

    The counts of the 480 variable genes and the positions are both measured, but their assignment is synthetic.
    """
    adata, rng = read_downloaded_file("baron_human"), create_rng("fly_pancreas", "positions")
    labels, is_later = adata.obs["celltype"].astype(str), adata.obs["donor"].isin(["human2", "human3"])
    pair = build_panel_pair("fly_pancreas", adata, select_variable_columns(adata.X, 480), labels, is_later)
    table, label_order = pd.read_csv(SHARED_DATA_DIRECTORY / "real/fly_positions.csv"), labels.value_counts().index
    return pair._replace(
        released=assign_fly_positions(pair.released, table[table["embryo"] == "E7-9h"], label_order, rng),
        later=assign_fly_positions(pair.later, table[table["embryo"] == "E9-10h"], label_order, rng),
    )


def generate_pairs() -> Iterator[Pair]:
    """Yield every pair of this family."""
    yield load_interferon_pair()
    yield load_targeted_panel_pair()
    yield load_blood_pair()
    yield load_human_pancreas_pair()
    yield load_mouse_pancreas_pair()
    yield load_celltypist_pair()
    yield load_seqfish_pair()
    yield load_heart_pair()
    yield build_fly_pair()
