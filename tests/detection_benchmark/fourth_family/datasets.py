"""Pairs of a released stage and a later stage, as count matrices."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from tests.support import SHARED_DATA_DIRECTORY
from vecheck.fixtures import Embryo

MAX_CELL_COUNT = 1500
MIN_LIBRARY_SIZE = 10
TARGET_SUM = 1e4


class Stage(NamedTuple):
    counts: np.ndarray
    labels: np.ndarray
    positions: np.ndarray | None

    def select_rows(self, rows):
        return Stage(self.counts[rows], self.labels[rows], None if self.positions is None else self.positions[rows])


class Pair(NamedTuple):
    name: str
    genes: list[str]
    released: Stage
    later: Stage


def create_rng(*names):
    """Return a generator seeded by `names`, so that no case depends on the order of the cases."""
    return np.random.default_rng([zlib.crc32(name.encode()) for name in names])


def scale_rows(counts, target_sum=TARGET_SUM):
    totals = counts.sum(axis=1, keepdims=True, dtype=np.float64)
    return counts * (target_sum / np.where(totals > 0, totals, 1))


def normalize_counts(counts):
    return np.log1p(scale_rows(counts))


def build_anndata(x, positions, genes):
    obs = pd.DataFrame(index=[f"cell_{index}" for index in range(len(x))])
    obsm = {} if positions is None else {"spatial_3D": positions.astype(np.float32)}
    return anndata.AnnData(sparse.csr_matrix(x.astype(np.float32)), obs, pd.DataFrame(index=genes), obsm=obsm)


def read_shared_file(relative_path):
    return anndata.read_h5ad(SHARED_DATA_DIRECTORY / relative_path)


def recover_counts(x, library_sizes=None):
    """Invert the normalisation of `x`. Without `library_sizes`, each row's smallest positive value is one count."""
    counts = sparse.csr_matrix(x, dtype=np.float64).expm1()
    counts.eliminate_zeros()
    if library_sizes is None:
        factors = [1 / row.min() if len(row) else 1 for row in np.split(counts.data, counts.indptr[1:-1])]
    else:
        factors = np.asarray(library_sizes) / TARGET_SUM
    counts.data = np.rint(counts.data * np.repeat(factors, np.diff(counts.indptr)))
    return counts


def build_pair(name, genes, counts, labels, released_mask, later_mask, positions=None):
    """Split sparse `counts` by two row masks. Each stage keeps its row order and at most MAX_CELL_COUNT rows."""
    counts = sparse.csr_matrix(counts)
    rng = create_rng(name)
    passes_quality_control = np.asarray(counts.sum(axis=1)).ravel() >= MIN_LIBRARY_SIZE
    stages = []
    for mask in (released_mask, later_mask):
        rows = np.sort(rng.permutation(np.flatnonzero(np.asarray(mask) & passes_quality_control))[:MAX_CELL_COUNT])
        stage_positions = None if positions is None else np.asarray(positions, dtype=np.float64)[rows]
        stages.append(Stage(counts[rows].toarray().astype(np.int64), np.asarray(labels, str)[rows], stage_positions))
    return Pair(name, list(genes), *stages)


def generate_worm_pairs():
    adata = read_shared_file("real/worm.h5ad")
    counts = recover_counts(adata.X)
    minutes = adata.obs["stage"].to_numpy(float)
    early, middle, late = minutes < 330, (minutes >= 330) & (minutes < 450), minutes >= 450
    most_detected = np.sort(np.argsort(-counts.getnnz(axis=0), kind="stable")[:500])
    # Every fifth gene preserves the sparsity of the whole panel within the limit of 2,000 genes.
    for name, columns, released, later in (
        ("worm_wide_panel", np.arange(0, adata.n_vars, 5), middle, late),
        ("worm_cut_panel", most_detected, early, middle),
    ):
        yield build_pair(name, adata.var_names[columns], counts[:, columns], adata.obs["celltype"], released, later)


def load_seqfish_pair():
    adata = read_shared_file("real/seqfish.h5ad")
    positions = np.column_stack([adata.obsm["spatial"], create_rng("seqfish", "z").uniform(0, 0.2, adata.n_obs)])
    embryos, labels = adata.obs["embryo"], adata.obs["celltype"]
    counts = recover_counts(adata.X)
    return build_pair("seqfish", adata.var_names, counts, labels, embryos == "1", embryos == "3", positions)


def load_heart_pair():
    adata = read_shared_file("real/heart_spots.h5ad")
    is_odd = np.array([int(section[0]) % 2 == 1 for section in adata.obs["section"]])
    counts, positions = recover_counts(adata.X), adata.obsm["spatial_3D"]
    return build_pair("heart_spots", adata.var_names, counts, adata.obs["celltype"], is_odd, ~is_odd, positions)


def load_thp1_pair():
    adata = read_shared_file("real/thp1_knockouts.h5ad")
    counts, targets = recover_counts(adata.X, adata.obs["n_counts"]), adata.obs["target"]
    is_knockout = targets.isin(["IFNGR1", "IFNGR2", "JAK2", "STAT1", "IRF1"])
    return build_pair("thp1", adata.var_names, counts, adata.obs["replicate"], targets == "non-targeting", is_knockout)


def load_chimera_pair():
    adata = read_shared_file("corpus/derived/miloDE_mouse_embryo_E8.5_log2.h5ad")
    is_late = adata.obs["stage_mapped"] == "E8.5"
    return build_pair("mouse_chimera", adata.var_names, adata.layers["raw"], adata.obs["cell_type"], ~is_late, is_late)


def load_reprogramming_pair():
    adata = read_shared_file("corpus/public/moscot_temporal.h5ad")
    is_late = adata.obs["day"].to_numpy(float) > 10.5
    counts = recover_counts(adata.X)
    return build_pair("reprogramming", adata.var_names, counts, adata.obs["cell_type"], ~is_late, is_late)


def simulate_embryo_pair():
    embryo = Embryo(600, density=0.2, seed=417)
    samples = [embryo.sample(1200, day, seed=3, raw=True) for day in (9.5, 10.5)]
    stages = [
        Stage(
            sample.layers["raw"].toarray().astype(np.int64),
            np.asarray(sample.obs["celltype"], str),
            np.asarray(sample.obsm["spatial_3D"]),
        )
        for sample in samples
    ]
    return Pair("simulated_embryo", embryo.genes, *stages)


def generate_pairs() -> Iterator[Pair]:
    yield from generate_worm_pairs()
    yield load_seqfish_pair()
    yield load_heart_pair()
    yield load_thp1_pair()
    yield load_chimera_pair()
    yield load_reprogramming_pair()
    yield simulate_embryo_pair()
