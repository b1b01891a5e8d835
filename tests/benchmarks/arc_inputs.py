"""Write simulated screens with Arc's 18,533 genes: `python -m tests.benchmarks.arc_inputs CASE ROLE...`."""

import sys
from typing import NamedTuple

import anndata
import h5py
import numpy as np
import pandas as pd

from tests.benchmarks.timing import DATA_DIRECTORY
from tests.challenges.screens import CONTROL_LABEL, write_arc_contract

GENE_NAMES = [f"Gene{index}" for index in range(18_533)]
CELLS_PER_GROUP = 400
CONTROL_GROUP_COUNT = 10
# Sampling billions of counts takes minutes, so they are looked up in a table with a row for each quantized log mean.
_LOG_MEANS = np.arange(-16, 8, 0.05)
_TABLE_WIDTH = 4096


class Case(NamedTuple):
    contexts: str
    perturbation_count: int
    median_log_mean: float


CASES = {
    "arc-50": Case("A", 50, -1.55),  # about 5,900 stored counts a cell
    "arc-300": Case("A", 300, -1.55),
    "arc-full": Case("ABC", 300, -4.45),  # about 1,000
}


def sample_group(case, group_index, effect_size, table, rng):
    """Return the (values, genes) of each cell of a group. About 5% of the genes respond, and cells differ in depth."""
    log_means = np.random.default_rng(0).normal(case.median_log_mean, 1.9, len(GENE_NAMES)).clip(-12, 5)
    effect_rng = np.random.default_rng([1, group_index])
    log_means += effect_size * effect_rng.normal(0, 0.4, len(log_means)) * (effect_rng.random(len(log_means)) < 0.05)
    gene_offsets = _LOG_MEANS.searchsorted(log_means) * _TABLE_WIDTH
    cells = []
    for depth in np.rint(rng.normal(0, 6, CELLS_PER_GROUP)).astype(int):  # one cell fits in the CPU cache
        columns = rng.integers(0, _TABLE_WIDTH, len(log_means), np.uint16)
        counts = table.take(gene_offsets + depth * _TABLE_WIDTH + columns, mode="clip")
        genes = np.flatnonzero(counts != 0)
        cells.append((counts.take(genes), genes))
    return cells


def write_screen(path, case, role):
    """Write X as CSR, one group at a time. The prediction has the target's effects at 70% of their size."""
    labels = GENE_NAMES[: case.perturbation_count] + [CONTROL_LABEL] * CONTROL_GROUP_COUNT * (role != "prediction")
    groups = pd.MultiIndex.from_product([list(case.contexts), labels], names=["context", "target_gene"])
    obs = groups.repeat(CELLS_PER_GROUP).to_frame(index=False).rename(index=str)
    obs["target"] = obs["target_gene"]  # the column that cell-eval2 reads
    anndata.AnnData(obs=obs, var=pd.DataFrame(index=GENE_NAMES)).write_h5ad(path)
    probabilities = 5 / (5 + np.exp(_LOG_MEANS[:, None]))
    table = np.random.default_rng(0).negative_binomial(5, probabilities, (len(_LOG_MEANS), _TABLE_WIDTH))
    table = table.astype(np.uint16)
    with h5py.File(path, "r+") as file:
        x = file.create_group("X")
        shape = (len(obs), len(GENE_NAMES))
        x.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape})
        data, indices = (
            x.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=(1 << 16,))
            for name, dtype in (("data", np.float32), ("indices", np.int32))
        )
        row_lengths = [[0]]
        for group_index, (_, label) in enumerate(groups):
            is_real = role == "target" or label == CONTROL_LABEL
            effect_size = 0 if label == CONTROL_LABEL else 1 if is_real else 0.7
            rng = np.random.default_rng([2, is_real, group_index])
            values, genes = zip(*sample_group(case, group_index, effect_size, table, rng), strict=True)
            for dataset, arrays in ((data, values), (indices, genes)):
                entries = np.concatenate(arrays, dtype=dataset.dtype)
                dataset.resize((len(dataset) + len(entries),))
                dataset[-len(entries) :] = entries
            row_lengths.append(list(map(len, genes)))
        x["indptr"] = np.cumsum(np.concatenate(row_lengths))


def write_case(name, *roles):
    case, directory = CASES[name], DATA_DIRECTORY / name
    directory.mkdir(parents=True, exist_ok=True)
    write_arc_contract(GENE_NAMES, GENE_NAMES[: case.perturbation_count], case.contexts, directory=directory)
    for role in roles:
        if not (directory / f"{role}.h5ad").exists():
            write_screen(directory / "partial.h5ad", case, role)
            (directory / "partial.h5ad").rename(directory / f"{role}.h5ad")


if __name__ == "__main__":
    write_case(*sys.argv[1:])
