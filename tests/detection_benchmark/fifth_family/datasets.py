"""Pairs of a released stage and a later stage, with other splits and panels than the fourth family."""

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


def load_worm_pair():
    """Split the worm time course at 510 minutes, on the 1,200 genes that are detected in the most cells."""
    adata = read_shared_file("real/worm.h5ad")
    counts, minutes = recover_counts(adata.X), adata.obs["stage"].to_numpy(float)
    columns = np.sort(np.argsort(-counts.getnnz(axis=0), kind="stable")[:1200])
    released, later = (minutes >= 390) & (minutes < 510), minutes >= 510
    genes, labels = adata.var_names[columns], adata.obs["celltype"]
    return build_pair("worm_late", genes, counts[:, columns], labels, released, later)


def load_sparse_worm_pair():
    """Split the worm time course at 390 minutes, on 3,000 random genes."""
    adata = read_shared_file("real/worm.h5ad")
    counts, minutes = recover_counts(adata.X), adata.obs["stage"].to_numpy(float)
    columns = np.sort(create_rng("worm_early", "genes").choice(adata.n_vars, 3000, replace=False))
    released, later = minutes < 390, (minutes >= 390) & (minutes < 510)
    genes, labels = adata.var_names[columns], adata.obs["celltype"]
    return build_pair("worm_early", genes, counts[:, columns], labels, released, later)


def generate_seqfish_pairs():
    """Pair embryos 2 and 1 on all genes, and embryos 3 and 2 on 200 random genes, with 6 synthetic z levels."""
    adata = read_shared_file("real/seqfish.h5ad")
    counts, embryos, labels = recover_counts(adata.X), adata.obs["embryo"], adata.obs["celltype"]
    for released, later, gene_count in (("2", "1", adata.n_vars), ("3", "2", 200)):
        name = f"seqfish_{released}_to_{later}"
        rng = create_rng(name, "genes")
        columns = np.sort(rng.choice(adata.n_vars, gene_count, replace=False))
        positions = np.column_stack([adata.obsm["spatial"], 0.06 * rng.integers(6, size=adata.n_obs)])
        masks = embryos == released, embryos == later
        yield build_pair(name, adata.var_names[columns], counts[:, columns], labels, *masks, positions)


def load_heart_pair():
    """Pair sections 1 to 5 with sections 6 to 9 of the heart, on every third gene."""
    adata = read_shared_file("real/heart_spots.h5ad")
    is_later = np.array([int(section[0]) > 5 for section in adata.obs["section"]])
    counts, labels, positions = recover_counts(adata.X)[:, ::3], adata.obs["celltype"], adata.obsm["spatial_3D"]
    return build_pair("heart_halves", adata.var_names[::3], counts, labels, ~is_later, is_later, positions)


def load_thp1_pair():
    """Pair the controls of replicates 1 and 2 with four knockouts from all replicates."""
    adata = read_shared_file("real/thp1_knockouts.h5ad")
    counts, targets = recover_counts(adata.X, adata.obs["n_counts"]), adata.obs["target"]
    released = (targets == "non-targeting") & (adata.obs["replicate"] != "rep_3")
    later = targets.isin(["SMAD4", "BRD4", "CUL3", "MYC"])
    return build_pair("thp1_regulators", adata.var_names, counts, adata.obs["replicate"], released, later)


def load_chimera_pair():
    """Pair the host cells of the mouse chimera with its injected, tomato-positive cells."""
    adata = read_shared_file("corpus/derived/miloDE_mouse_embryo_E8.5_log2.h5ad")
    is_injected = adata.obs["tomato"].astype(str) == "True"
    counts, labels = adata.layers["raw"], adata.obs["cell_type"]
    return build_pair("chimera_injected", adata.var_names, counts, labels, ~is_injected, is_injected)


def load_pbmc_pair():
    """Split 700 blood cells at random, with a higher fraction of the myeloid cells in the later stage."""
    adata = read_shared_file("corpus/public/scanpy_pbmc68k_reduced.h5ad")
    counts, labels = recover_counts(adata.raw.X, adata.obs["n_counts"]), adata.obs["bulk_labels"]
    later_probabilities = np.where(labels.isin(["Dendritic", "CD14+ Monocyte"]), 0.65, 0.35)
    is_later = create_rng("pbmc", "split").random(adata.n_obs) < later_probabilities
    return build_pair("pbmc", adata.raw.var_names, counts, labels, ~is_later, is_later)


def simulate_embryo_pair():
    """Sample E8.25 and E9.5 of a synthetic embryo with 498 genes and a density of 0.08."""
    embryo = Embryo(498, density=0.08, seed=2903)
    samples = [embryo.sample(1400, 8.25, seed=11, raw=True), embryo.sample(1000, 9.5, seed=12, raw=True)]
    counts = sparse.vstack([sample.layers["raw"] for sample in samples])
    labels = np.concatenate([np.asarray(sample.obs["celltype"], str) for sample in samples])
    positions = np.vstack([sample.obsm["spatial_3D"] for sample in samples])
    is_later = np.arange(len(labels)) >= samples[0].n_obs
    return build_pair("simulated_sparse_embryo", embryo.genes, counts, labels, ~is_later, is_later, positions)


def generate_pairs() -> Iterator[Pair]:
    """Yield every pair of this family."""
    yield load_worm_pair()
    yield load_sparse_worm_pair()
    yield from generate_seqfish_pairs()
    yield load_heart_pair()
    yield load_thp1_pair()
    yield load_chimera_pair()
    yield load_pbmc_pair()
    yield simulate_embryo_pair()
