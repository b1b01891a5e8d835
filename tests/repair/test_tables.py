"""Tables in obsm and varm whose index differs from that of their axis."""

from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest

import vecheck
from tests.support import get_finding
from vecheck.fixtures import save
from vecheck.fixtures.recipes import write_coordinate_table
from vecheck.fixtures.small import SMALL_CELL_COUNT, make_small_contract, make_valid_prediction

R_ROW_NAMES = [str(number) for number in range(1, SMALL_CELL_COUNT + 1)]
CELL_NAMES = [f"cell{name}" for name in R_ROW_NAMES]


def write_prediction(table_names, cell_names=CELL_NAMES):
    adata = make_valid_prediction()
    adata.obs_names = cell_names
    with h5py.File(save(adata, Path("a.h5ad")), "r+") as file:
        write_coordinate_table(file, table_names)
    return adata.obsm["spatial_3D"]


@pytest.mark.parametrize(
    ("table_names", "row_step", "expected_cause"),
    [(R_ROW_NAMES, 1, "row numbers 1 to 120"), (CELL_NAMES[::-1], -1, "another order")],
)
def test_fix_reindexes_coordinate_table(table_names, row_step, expected_cause):
    coordinates = write_prediction(table_names)
    finding = get_finding(vecheck.check("a.h5ad", make_small_contract()), "file-index")
    assert expected_cause in finding.message
    assert ("vecheck fix" in finding.hint, "--allow" in finding.hint) == (True, False)
    repair = vecheck.fix("a.h5ad", "b.h5ad", make_small_contract())
    assert (repair.report.codes, len(repair.changes)) == (set(), 1)
    np.testing.assert_array_equal(anndata.read_h5ad("b.h5ad").obsm["spatial_3D"], coordinates[::row_step])


@pytest.mark.parametrize(
    ("table_names", "cell_names"),
    [(R_ROW_NAMES[::-1], CELL_NAMES), (R_ROW_NAMES, R_ROW_NAMES[::-1]), (["other", *CELL_NAMES[1:]], CELL_NAMES)],
)
def test_fix_rejects_table_with_undetermined_row_order(table_names, cell_names):
    write_prediction(table_names, cell_names)
    repair = vecheck.fix("a.h5ad", "b.h5ad", make_small_contract(), allow="strip")
    assert (repair.output, "vecheck fix" in get_finding(repair.report, "file-index").hint) == (None, False)


def test_fix_reindexes_varm_table_with_integer_index_after_other_repairs():
    write_prediction(R_ROW_NAMES)
    with h5py.File("a.h5ad", "r+") as file:
        anndata.io.write_elem(file["varm"], "loadings", pd.DataFrame({"pc1": np.arange(200.0)}))
        file["layers/broken"] = np.zeros((3, 3))
    repair = vecheck.fix("a.h5ad", "b.h5ad", make_small_contract(), allow="strip")
    assert repair.report.verdict == "valid"
    with h5py.File("a.h5ad", "r+") as file:
        del file["layers/broken"]
    vecheck.fix("a.h5ad", "b.h5ad", make_small_contract())
    assert list(anndata.read_h5ad("b.h5ad").varm["loadings"]["pc1"]) == list(range(200))
