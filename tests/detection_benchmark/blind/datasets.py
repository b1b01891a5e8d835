"""Pairs of a released stage and a later stage. All counts are measured; ../download.py fetches three data sets.

Only the worm is a time course. In the other pairs, a sample, a region or a condition represents the later stage.
"""

from collections.abc import Iterator

import anndata
import numpy as np
import pandas as pd

from tests.detection_benchmark.eighth_family.datasets import (
    assign_fly_positions,
    build_panel_pair,
    read_downloaded_file,
    sample_detected_columns,
    split_by_composition,
)
from tests.detection_benchmark.fourth_family.datasets import (
    Pair,
    build_pair,
    create_rng,
    read_shared_file,
    recover_counts,
)
from tests.detection_benchmark.sixth_family.datasets import select_variable_columns
from tests.support import SHARED_DATA_DIRECTORY

# The labels of PBMC 3k, translated to the coarser labels of PBMC 4k.
COARSE_BLOOD_LABELS = {
    "CD4 T": "T_CD4",
    "CD8 T": "T_CD8",
    "CD14 Monocytes": "MNP",
    "FCGR3A Monocytes": "MNP",
    "Dendritic": "MNP",
}


def read_shared_counts(relative_path):
    """Return the log-normalised shared file at `relative_path`, with counts in X."""
    adata = read_shared_file(relative_path)
    adata.X = recover_counts(adata.X)
    return adata


def read_striatum_counts():
    """Return 1,000 human striatum cells (GSE225158) from Gemma's test file, which stores genes by cells."""
    adata = read_shared_file("corpus/public/gemma_GSE225158_seurat.h5ad")
    return anndata.AnnData(recover_counts(adata.X.T), adata.var, adata.obs[[]])


def select_detected_columns(adata, gene_count):
    """Return the sorted indices of the `gene_count` genes that are detected in the most cells."""
    return np.sort(np.argsort(-adata.X.getnnz(axis=0), kind="stable")[:gene_count])


def add_fly_positions(pair):
    """Assign the stages of `pair` to two fly embryos (Qiu et al. 2024). The assignment is synthetic."""
    table, rng = pd.read_csv(SHARED_DATA_DIRECTORY / "real/fly_positions.csv"), create_rng(pair.name, "positions")
    label_order = pd.Index(np.union1d(pair.released.labels, pair.later.labels))
    return pair._replace(
        released=assign_fly_positions(pair.released, table[table["embryo"] == "E7-9h"], label_order, rng),
        later=assign_fly_positions(pair.later, table[table["embryo"] == "E9-10h"], label_order, rng),
    )


def generate_blood_pairs():
    """Split 10x Genomics' PBMC 3k twice: on 3,000 random genes, and on 500 variable genes with fly positions."""
    adata, rng = read_downloaded_file("pbmc_3k"), create_rng("pbmc_3k", "split")
    labels = np.asarray(adata.obs["celltype"], str)
    columns = sample_detected_columns(adata, 3000, rng)
    yield build_panel_pair("pbmc_3k", adata, columns, labels, split_by_composition(labels, rng))
    adata = adata[:, select_detected_columns(adata, 4000)].copy()
    columns = select_variable_columns(adata.X, 500)
    yield add_fly_positions(build_panel_pair("fly_blood", adata, columns, labels, split_by_composition(labels, rng)))


def load_blood_sample_pair():
    """Pair 10x Genomics' PBMC 4k with its PBMC 3k, on 1,600 random genes among the 6,000 most often detected."""
    samples = {name: read_downloaded_file(name) for name in ("pbmc_4k", "pbmc_3k")}
    samples = {name: sample[:, ~sample.var_names.duplicated()] for name, sample in samples.items()}
    adata = anndata.concat(samples, label="sample", index_unique="_")
    columns = np.sort(create_rng("pbmc_samples", "panel").choice(select_detected_columns(adata, 6000), 1600, False))
    labels = [COARSE_BLOOD_LABELS.get(label, label) for label in adata.obs["celltype"]]
    return build_panel_pair("pbmc_samples", adata, columns, labels, adata.obs["sample"] == "pbmc_3k")


def generate_striatum_pairs():
    """Pair caudate with putamen (GSE225158) on 1,000 genes, and two halves of the donors on 400, with fly positions."""
    adata = read_striatum_counts()
    labels, donors = adata.obs["celltype3"], adata.obs["ID"].astype(str)
    yield build_panel_pair("striatum", adata, np.arange(adata.n_vars), labels, adata.obs["Region"] == "Putamen")
    is_later = donors.isin(np.unique(donors)[::2])
    columns = select_detected_columns(adata, 400)
    yield add_fly_positions(build_panel_pair("fly_striatum", adata, columns, labels, is_later))


def load_myeloid_pair():
    """Pair control with interferon-stimulated monocytes and dendritic cells (Kang et al. 2018), on 2,000 genes."""
    adata = read_downloaded_file("kang_labelled")
    adata = adata[adata.obs["celltype"].str.contains("Monocytes|DC")].copy()
    columns, is_later = select_detected_columns(adata, 2000), adata.obs["condition"] == "stimulated"
    return build_panel_pair("myeloid_interferon", adata, columns, adata.obs["celltype"], is_later)


def load_worm_pair():
    """Split the worm's neurons (Packer et al. 2019) at 390 minutes, on 2,400 random genes."""
    adata = read_shared_counts("real/worm.h5ad")
    columns = sample_detected_columns(adata, 2400, create_rng("worm_390", "panel"))
    return build_panel_pair("worm_390", adata, columns, adata.obs["celltype"], adata.obs["stage"].to_numpy(float) > 390)


def load_seqfish_pair():
    """Pair embryos 3 and 2 (Lohoff et al. 2021) without their neural cells, with a synthetic normal z."""
    adata = read_shared_counts("real/seqfish.h5ad")
    embryos, labels = adata.obs["embryo"], adata.obs["celltype"]
    masks = [~labels.str.contains("brain|Spinal|Neural") & (embryos == name) for name in "32"]
    positions = np.column_stack([adata.obsm["spatial"], create_rng("seqfish_body", "z").normal(0, 0.08, adata.n_obs)])
    return build_pair("seqfish_body", adata.var_names, adata.X, labels, *masks, positions)


def load_heart_pair():
    """Pair heart sections 2, 3, 6 and 8 with the other five (Asp et al. 2019), on 1,100 variable genes."""
    adata = read_shared_counts("real/heart_spots.h5ad")
    is_released = adata.obs["section"].astype(str).str[0].isin(list("2368"))
    adata = adata[:, select_variable_columns(adata.X, 1100)].copy()
    labels, positions = adata.obs["celltype"], adata.obsm["spatial_3D"]
    return build_pair("heart_variable", adata.var_names, adata.X, labels, is_released, ~is_released, positions)


def generate_pairs() -> Iterator[Pair]:
    """Yield every pair of this family."""
    yield from generate_blood_pairs()
    yield load_blood_sample_pair()
    yield from generate_striatum_pairs()
    yield load_myeloid_pair()
    yield load_worm_pair()
    yield load_seqfish_pair()
    yield load_heart_pair()
