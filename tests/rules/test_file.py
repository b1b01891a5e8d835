"""Findings on arrays that are not scored, and on the format of HDF5 2.0."""

from pathlib import Path

import anndata
import h5py
import numpy as np
import pytest
from scipy import sparse

import vecheck
from tests.support import get_finding
from vecheck.fixtures import save
from vecheck.fixtures.small import make_released_stage, make_small_contract, make_valid_prediction


@pytest.mark.slow
@pytest.mark.parametrize("is_null", [False, True])
@pytest.mark.parametrize("mapping_name", ["layers", "obsm", "uns"])
def test_values_absent_names_unscored_array(mapping_name, is_null):
    adata = make_valid_prediction()
    getattr(adata, mapping_name)["model's"] = sparse.csr_matrix(adata.X)
    with h5py.File(save(adata, Path("a.h5ad")), "r+") as file:
        del file["X"]
        if is_null:
            anndata.io.write_elem(file, "X", None)
    finding = get_finding(vecheck.check("a.h5ad", make_small_contract()), "values-absent")
    assert f"""adata.{mapping_name}["model's"], adata.layers['raw'] have the shape""" in finding.message
    adata = anndata.read_h5ad("a.h5ad")
    exec(finding.script, {"adata": adata})
    assert vecheck.check(adata, make_small_contract()).verdict == "valid"


def test_released_copy_names_unscored_array():
    stage = make_released_stage()
    adata = stage[::5].copy()
    adata.obsm["predicted"] = adata.X.copy()
    finding = get_finding(vecheck.check(adata, make_small_contract(), against=stage), "released-copy")
    assert ("adata.obsm['predicted']" in finding.message, "spatial_3D" in finding.message) == (True, False)


# Each expectation is whether h5py 3.15.1 (HDF5 1.14.6) fails to read the object.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("libver", "dataset_options", "attribute", "requires_hdf5_2"),
    [
        ("latest", {"compression": "gzip"}, 1, True),
        ("latest", {"fletcher32": True}, 1, True),
        ("latest", {"dtype": bool}, 1, True),
        ("latest", {}, True, True),
        ("latest", {"chunks": (2,)}, 1, False),
        ("v114", {"compression": "gzip", "dtype": bool}, True, False),
    ],
)
def test_file_portability_reports_hdf5_2_format(libver, dataset_options, attribute, requires_hdf5_2):
    with h5py.File(save(make_valid_prediction(), Path("a.h5ad")), "r+", libver=(libver, "latest")) as file:
        file.create_dataset("uns/values", data=np.arange(4), **dataset_options).attrs["flag"] = attribute
    report = vecheck.check("a.h5ad", make_small_contract())
    assert report.verdict == "valid"
    assert [finding.location for finding in report.findings] == ["/uns/values"] * requires_hdf5_2
    repair = vecheck.fix("a.h5ad", "b.h5ad", make_small_contract())
    assert (repair.report.codes, len(repair.changes)) == (set(), requires_hdf5_2)
