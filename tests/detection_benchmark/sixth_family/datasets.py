"""Pairs of a released stage and a later stage, with other splits and panels than the fourth and fifth families."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from tests.detection_benchmark.fourth_family.datasets import (
    Pair,
    build_pair,
    create_rng,
    read_shared_file,
    recover_counts,
)
from vecheck.fixtures import Embryo


def select_variable_columns(counts, gene_count):
    """Return the sorted indices of the `gene_count` columns of sparse `counts` with the highest log1p variance."""
    variances = np.log1p(counts.toarray()).var(axis=0)
    return np.sort(np.argsort(-variances, kind="stable")[:gene_count])


def generate_worm_pairs():
    """Pair the worm's collection batches on 5,000 genes, and split it at 420 minutes on 300 variable genes."""
    adata = read_shared_file("real/worm.h5ad")
    counts, minutes, batches = recover_counts(adata.X), adata.obs["stage"].to_numpy(float), adata.obs["batch"]
    is_early_batch = batches.isin(["Waterston_300_minutes", "Waterston_400_minutes"])
    for name, columns, released, later in (
        ("worm_batches", np.arange(1, adata.n_vars, 2), is_early_batch, batches.str.contains("500_minutes")),
        ("worm_variable_genes", select_variable_columns(counts, 300), minutes < 420, minutes >= 420),
    ):
        yield build_pair(name, adata.var_names[columns], counts[:, columns], adata.obs["celltype"], released, later)


def generate_seqfish_pairs():
    """Pair embryos 1 and 2 on all genes, and 2 and 3 on 150 variable genes, with 4 synthetic z levels."""
    adata = read_shared_file("real/seqfish.h5ad")
    counts, embryos, labels = recover_counts(adata.X), adata.obs["embryo"], adata.obs["celltype"]
    for released, later, gene_count in (("1", "2", adata.n_vars), ("2", "3", 150)):
        name = f"seqfish_{released}_to_{later}"
        columns = select_variable_columns(counts, gene_count)
        positions = np.column_stack([adata.obsm["spatial"], 0.1 * create_rng(name, "z").integers(4, size=adata.n_obs)])
        masks = [(embryos == embryo) & (labels != "Low quality") for embryo in (released, later)]
        yield build_pair(name, adata.var_names[columns], counts[:, columns], labels, *masks, positions)


def load_heart_pair():
    """Pair sections 2, 5 and 8 of the heart with the other six, on 1,000 variable genes."""
    adata = read_shared_file("real/heart_spots.h5ad")
    is_released = np.array([section[0] in "258" for section in adata.obs["section"]])
    counts, labels, positions = recover_counts(adata.X), adata.obs["celltype"], adata.obsm["spatial_3D"]
    columns = select_variable_columns(counts, 1000)
    genes = adata.var_names[columns]
    return build_pair("heart_sections", genes, counts[:, columns], labels, is_released, ~is_released, positions)


def load_thp1_pair():
    """Pair the controls of replicate 3 with the knockouts of replicate 1."""
    adata = read_shared_file("real/thp1_knockouts.h5ad")
    counts, replicates = recover_counts(adata.X, adata.obs["n_counts"]), adata.obs["replicate"]
    is_control = adata.obs["target"] == "non-targeting"
    released, later = is_control & (replicates == "rep_3"), ~is_control & (replicates == "rep_1")
    return build_pair("thp1_replicates", adata.var_names, counts, adata.obs["celltype"], released, later)


def load_chimera_pair():
    """Pair the chimera's host cells that map to E8.25 or earlier with its injected cells that map to E8.5."""
    adata = read_shared_file("corpus/derived/miloDE_mouse_embryo_E8.5_log2.h5ad")
    is_injected, is_late = adata.obs["tomato"].astype(str) == "True", adata.obs["stage_mapped"] == "E8.5"
    masks = ~is_injected & ~is_late, is_injected & is_late
    return build_pair("chimera_stages", adata.var_names, adata.layers["raw"], adata.obs["cell_type"], *masks)


def load_t_cell_pair():
    """Pair 105 T cells from blood and adjacent tissue with 95 from tumours."""
    adata = read_shared_file("corpus/public/scirpy_wu2020_200.h5ad")
    is_tumor = adata.obs["source"] == "Tumor"
    return build_pair("t_cells", adata.var_names, adata.X, adata.obs["cluster_orig"], ~is_tumor, is_tumor)


def simulate_knockout_pair():
    """Sample the wild type and a knockout of a synthetic E9.5 embryo with 500 genes and a density of 0.11."""
    embryo = Embryo(500, density=0.11, seed=6151)
    samples = [embryo.sample(1100, seed=21, raw=True), embryo.sample(1300, knockout=0.8, seed=22, raw=True)]
    counts = sparse.vstack([sample.layers["raw"] for sample in samples])
    labels = np.concatenate([np.asarray(sample.obs["celltype"], str) for sample in samples])
    positions = np.vstack([sample.obsm["spatial_3D"] for sample in samples])
    is_later = np.arange(len(labels)) >= samples[0].n_obs
    return build_pair("simulated_knockout", embryo.genes, counts, labels, ~is_later, is_later, positions)


def generate_pairs() -> Iterator[Pair]:
    """Yield every pair of this family."""
    yield from generate_worm_pairs()
    yield from generate_seqfish_pairs()
    yield load_heart_pair()
    yield load_thp1_pair()
    yield load_chimera_pair()
    yield load_t_cell_pair()
    yield simulate_knockout_pair()
