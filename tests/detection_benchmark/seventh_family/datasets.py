"""Pairs of a released stage and a later stage, with other splits and panels than the fourth to sixth families."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from tests.detection_benchmark.fourth_family.datasets import (
    Pair,
    Stage,
    build_pair,
    create_rng,
    read_shared_file,
    recover_counts,
)
from tests.detection_benchmark.sixth_family.datasets import select_variable_columns
from tests.support import SHARED_DATA_DIRECTORY
from vecheck.fixtures import Embryo


def generate_worm_pairs():
    """Pair two time windows of the worm on all 10,000 genes, and its two laboratories on 800 variable genes."""
    adata = read_shared_file("real/worm.h5ad")
    counts, minutes, labels = recover_counts(adata.X), adata.obs["stage"].to_numpy(float), adata.obs["celltype"]
    released, later = (minutes >= 270) & (minutes < 410), (minutes >= 410) & (minutes < 580)
    yield build_pair("worm_full_panel", adata.var_names, counts, labels, released, later)
    is_murray, columns = adata.obs["batch"].str.startswith("Murray"), select_variable_columns(counts, 800)
    yield build_pair("worm_laboratories", adata.var_names[columns], counts[:, columns], labels, is_murray, ~is_murray)


def generate_seqfish_pairs():
    """Pair embryos 3 and 1 on all genes, and the mesoderm of 2 and 3 on 250 random genes, with 5 synthetic z levels."""
    adata = read_shared_file("real/seqfish.h5ad")
    counts, embryos, labels = recover_counts(adata.X), adata.obs["embryo"], adata.obs["celltype"]
    is_mesoderm = labels.str.contains("mesoderm|Cardio|Endothelium|Haemato|tome|somitic")
    for name, released, later, gene_count in (
        ("seqfish_3_to_1", embryos == "3", embryos == "1", adata.n_vars),
        ("seqfish_mesoderm", is_mesoderm & (embryos == "2"), is_mesoderm & (embryos == "3"), 250),
    ):
        rng = create_rng(name, "panel")
        columns = np.sort(rng.choice(adata.n_vars, gene_count, replace=False))
        positions = np.column_stack([adata.obsm["spatial"], 0.08 * rng.integers(5, size=adata.n_obs)])
        yield build_pair(name, adata.var_names[columns], counts[:, columns], labels, released, later, positions)


def load_heart_pair():
    """Pair the heart sections of slide CN73 with those of slide CN74, on 500 variable genes."""
    adata = read_shared_file("real/heart_spots.h5ad")
    counts, labels, positions = recover_counts(adata.X), adata.obs["celltype"], adata.obsm["spatial_3D"]
    is_later, columns = adata.obs["section"].str.contains("CN74"), select_variable_columns(counts, 500)
    genes = adata.var_names[columns]
    return build_pair("heart_slides", genes, counts[:, columns], labels, ~is_later, is_later, positions)


def load_thp1_pair():
    """Pair the controls of replicate 2 with seven knockouts from replicates 2 and 3."""
    adata = read_shared_file("real/thp1_knockouts.h5ad")
    counts = recover_counts(adata.X, adata.obs["n_counts"])
    targets, replicates = adata.obs["target"], adata.obs["replicate"]
    released = (targets == "non-targeting") & (replicates == "rep_2")
    later = targets.isin(["STAT1", "STAT2", "STAT3", "JAK2", "IRF7", "NFKBIA", "SPI1"]) & (replicates != "rep_1")
    return build_pair("thp1_signalling", adata.var_names, counts, adata.obs["celltype"], released, later)


def load_chimera_pair():
    """Pair the chimera's cells that map to E8.0 or earlier with those that map to E8.25."""
    adata = read_shared_file("corpus/derived/miloDE_mouse_embryo_E8.5_log2.h5ad")
    masks = adata.obs["stage_mapped"].isin(["E7.75", "E8.0"]), adata.obs["stage_mapped"] == "E8.25"
    return build_pair("chimera_early", adata.var_names, adata.layers["raw"], adata.obs["cell_type"], *masks)


def load_cortex_pair():
    """Split the 200 measured, deeply sequenced cells of the SAVER example at random."""
    adata = read_shared_file("real/saver.h5ad")
    is_later = create_rng("cortex", "split").permutation(adata.n_obs) < 110
    counts, labels = recover_counts(adata.layers["measured"]), np.full(adata.n_obs, "cortex")
    return build_pair("cortex", adata.var_names, counts, labels, ~is_later, is_later)


def simulate_fly_pair():
    """Assign synthetic cells with 497 genes to the measured positions of two fly embryos, one cell type per tissue."""
    table = pd.read_csv(SHARED_DATA_DIRECTORY / "real/fly_positions.csv")
    embryo, rng = Embryo(497, density=0.1, seed=7727), create_rng("fly")
    samples = [embryo.sample(12_000, day, seed=31 + index, raw=True) for index, day in enumerate((8.75, 9.5))]
    type_counts = pd.concat([sample.obs["celltype"].astype(str).value_counts() for sample in samples], axis=1)
    cell_types = type_counts.dropna().min(axis=1).sort_values(ascending=False, kind="stable").index
    tissues = table["tissue"].value_counts().index
    type_by_tissue = {tissue: cell_types[index % len(cell_types)] for index, tissue in enumerate(tissues)}
    stages = []
    for name, sample, cell_count in zip(("E7-9h", "E9-10h"), samples, (1500, 1250), strict=True):
        cells = table[table["embryo"] == name].sample(cell_count, random_state=rng).sort_index()
        labels, rows = np.asarray(cells["tissue"].map(type_by_tissue), str), np.zeros(cell_count, int)
        for label in np.unique(labels):
            candidates = np.flatnonzero(sample.obs["celltype"] == label)
            rows[labels == label] = rng.choice(candidates, (labels == label).sum(), replace=False)
        counts = sample.layers["raw"][rows].toarray().astype(np.int64)
        stages.append(Stage(counts, labels, cells[["x", "y", "z"]].to_numpy(float, copy=True)))
    return Pair("simulated_fly", embryo.genes, *stages)


def generate_pairs() -> Iterator[Pair]:
    """Yield every pair of this family."""
    yield from generate_worm_pairs()
    yield from generate_seqfish_pairs()
    yield load_heart_pair()
    yield load_thp1_pair()
    yield load_chimera_pair()
    yield load_cortex_pair()
    yield simulate_fly_pair()
