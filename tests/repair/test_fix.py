"""`vecheck.fix` and the `fix` command."""

import os
import signal
import subprocess
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vecheck
from tests.oracle import load_with_veckit
from tests.support import SHARED_DATA_DIRECTORY, VECHECK_COMMAND, requires_shared_data, write_contract
from vecheck.defaults import LOSSY_REPAIR_STEPS
from vecheck.fixtures import Embryo, save
from vecheck.fixtures.recipes import CORRUPTION_RECIPES
from vecheck.fixtures.small import SMALL_EMBRYO, make_small_contract, make_valid_prediction

ENSEMBL_IDS = [f"ENSMUSG{index:011}" for index in range(200)]


def read_adata(path="b.h5ad"):
    return anndata.read_h5ad(path)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    corruptions=st.sets(st.sampled_from(["shuffle", "upper", "celltype", "label", "float64", "transpose"])),
    layout=st.sampled_from(["csr", "csc", "dense", "csr+gzip"]),
)
def test_fix_reverts_lossless_corruptions(corruptions, layout):
    original = make_valid_prediction()
    original.var["length"] = np.arange(200)
    original.varm["loadings"] = np.arange(400.0).reshape(200, 2)
    original.uns["model"] = {"steps": 5}
    adata = original[:, np.random.default_rng(0).permutation(200) if "shuffle" in corruptions else slice(None)].copy()
    adata = anndata.AnnData(
        adata.X.astype("f8" if "float64" in corruptions else "f4"),
        adata.obs,
        adata.var,
        dict(adata.uns),
        obsm=dict(adata.obsm),
        varm=dict(adata.varm),
        layers={"raw": adata.layers["raw"]},
    )
    if "upper" in corruptions:
        adata.var_names = adata.var_names.str.upper()
    if "label" in corruptions:
        adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories({"Neural Tube": "neural-tube"})
    if "celltype" in corruptions:
        adata.obs["celltype"] = adata.obs.pop("cell_type")
    input_bytes = save(adata.T if "transpose" in corruptions else adata, Path("a.h5ad"), layout).read_bytes()
    assert vecheck.fix("a.h5ad", "b.h5ad", make_small_contract()).report.findings == ()
    fixed = read_adata()
    assert np.array_equal(load_with_veckit("b.h5ad", SMALL_EMBRYO.genes), original.X)
    assert np.array_equal(fixed.layers["raw"], original.layers["raw"])
    assert np.array_equal(fixed.varm["loadings"], original.varm["loadings"])
    assert np.array_equal(fixed.obsm["spatial_3D"], original.obsm["spatial_3D"])
    assert list(fixed.var["length"]) == list(range(200))
    assert list(fixed.obs["cell_type"]) == list(original.obs["cell_type"])
    assert (fixed.uns["model"], fixed.X.dtype) == ({"steps": 5}, np.float32)
    assert Path("a.h5ad").read_bytes() == input_bytes


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dense", "csc"])
@pytest.mark.parametrize(
    "recipe_name",
    ["scale-counts:raw counts", "scale-log-base:log2", "scale-double-log:log1p twice", "scale-mixed:three cells raw"],
)
def test_fix_renormalize_restores_original_values(recipe_name, layout):
    CORRUPTION_RECIPES[recipe_name].write_file(Path("a.h5ad"))
    vecheck.fix(
        save(read_adata("a.h5ad"), Path("c.h5ad"), layout), "b.h5ad", make_small_contract(), allow="renormalise"
    )
    assert load_with_veckit("b.h5ad") == pytest.approx(make_valid_prediction().X, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe_name", ["genes-missing", "cells-count", "values-nonfinite", "scale-centred:z-scores", "scale-binary:0 or 1"]
)
def test_fix_leaves_unrecoverable_values_unchanged(recipe_name):
    recipe = CORRUPTION_RECIPES[recipe_name]
    recipe.write_file(Path("a.h5ad"))
    repair = vecheck.fix("a.h5ad", "b.h5ad", make_small_contract(), allow=set(LOSSY_REPAIR_STEPS) - {"calibrate"})
    assert repair.report.codes == recipe.expected_codes
    assert np.array_equal(read_adata().X, read_adata("a.h5ad").X, equal_nan=True)


@pytest.mark.slow
def test_fix_subsample_is_uniform_and_seeded(run_cli):
    save(Embryo.for_board("T3:gata4").sample(9000), Path("a.h5ad"))
    sampled_rows = []
    for seed in (1, 1, 2):
        command = f"fix a.h5ad -o b.h5ad -c T2:embryo:val_interp --allow subsample --allow drop-genes --seed {seed}"
        assert run_cli(command).exit_status == 0
        sampled_rows.append([int(name[5:]) for name in read_adata().obs_names])
    assert sampled_rows[0] == sampled_rows[1] != sampled_rows[2]
    assert (len(set(sampled_rows[0])), np.mean(sampled_rows[0])) == (5000, pytest.approx(4500, abs=150))


def test_fix_writes_only_portable_encodings():
    adata = make_valid_prediction()
    adata.raw = adata
    adata.obs["note"] = pd.array(["a", None] * 60, "string")
    adata.var.index = adata.var.index.astype("string")
    adata.uns["log1p"] = {"base": None}
    with anndata.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad("a.h5ad", convert_strings_to_categoricals=False)
    assert vecheck.check("a.h5ad", make_small_contract()).codes == {"file-portability"}
    assert vecheck.fix("a.h5ad", "b.h5ad", make_small_contract()).report.codes == set()
    assert (read_adata().obs["note"].isna().sum(), read_adata().raw.shape) == (60, (120, 200))


@pytest.mark.slow
@requires_shared_data
@pytest.mark.parametrize(
    "file_stem",
    [
        "ad0.13.5_csr_zstd",
        "ad0.13.5_csr_bigendian",
        "anndata-rs_snapatac2-2.10.0_csr",
        "ad0.6.22.post1_csr_dotraw",
        "ad0.13.5_csr_duplicate_indices_cancelling",
    ],
)
def test_fix_converts_files_from_other_writers(file_stem):
    reference_path = SHARED_DATA_DIRECTORY / "corpus/writers/ad0.12.19_csr.h5ad"
    contract = write_contract(read_adata(reference_path).var_names)
    assert (
        vecheck.fix(SHARED_DATA_DIRECTORY / f"corpus/writers/{file_stem}.h5ad", "b.h5ad", contract).report.findings
        == ()
    )
    assert load_with_veckit("b.h5ad") == pytest.approx(load_with_veckit(reference_path), abs=1e-5)


def test_fix_writes_no_copy_of_invalid_sparse_matrix(run_cli):
    CORRUPTION_RECIPES["file-sparse-structure"].write_file(Path("a.h5ad"))
    result = run_cli("fix a.h5ad -o b.h5ad --allow strip -c", write_contract(SMALL_EMBRYO.genes))
    assert result.exit_status == 1
    assert "file-sparse-structure" in result.stdout
    assert list(Path().glob("*b.h5ad")) == []


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_fix_rejects_output_linked_to_input(run_cli, create_link):
    create_link(save(make_valid_prediction(), Path("a.h5ad")), "b.h5ad")
    result = run_cli("fix a.h5ad --output b.h5ad")
    assert (result.exit_status, "is the input" in result.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_fix_leaves_no_files_when_interrupted(signal_number):
    save(Embryo.for_board("T3:gata4").sample(7000)[:, ::-1], Path("a.h5ad"), "dense+gzip")
    with subprocess.Popen(
        [*VECHECK_COMMAND, "fix", "a.h5ad", "-o", "b.h5ad", "-c", "T3:gata4"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it as ignored
    ) as process:
        while not list(Path().glob(".vecheck-*.tmp")) and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(signal_number)
        assert b"Traceback" not in process.stderr.read()
    assert (process.returncode, [path.name for path in Path().iterdir()]) == (130, ["a.h5ad"])


def test_fix_strip_retains_coordinates_of_transposed_file():
    adata = make_valid_prediction().T
    adata.raw = adata
    repair = vecheck.fix(save(adata, Path("a.h5ad")), "b.h5ad", make_small_contract(), allow="strip")
    fixed = read_adata()
    assert (repair.report.verdict, list(fixed.obsm), "raw" in fixed.layers) == ("valid", ["spatial_3D"], False)


def test_fix_requires_strip_to_transpose_file_with_raw(run_cli):
    adata = make_valid_prediction().T
    adata.raw = adata
    save(adata, Path("a.h5ad"))
    contract_path = write_contract(SMALL_EMBRYO.genes)
    with pytest.raises(vecheck.VecheckError, match="add 'strip' to `allow`"):
        vecheck.fix("a.h5ad", "b.h5ad", contract_path)
    assert "add 'strip' to --allow" in run_cli("fix a.h5ad -o b.h5ad -c", contract_path).stderr


def test_fix_requires_panel_names_to_reorder_genes():
    recipe = CORRUPTION_RECIPES["genes-order:fingerprint"]
    recipe.write_file(Path("a.h5ad"))
    with pytest.raises(vecheck.VecheckError, match="a released stage as `genes`"):
        vecheck.fix("a.h5ad", "b.h5ad", recipe.contract)


def test_fix_takes_gene_names_from_panel_column():
    adata = make_valid_prediction()
    adata.var["symbol"] = adata.var_names
    adata.var_names = ENSEMBL_IDS
    assert vecheck.fix(save(adata, Path("a.h5ad")), "b.h5ad", make_small_contract()).report.verdict == "valid"
    assert list(read_adata().var["former_index"]) == list(adata.var_names)


def test_fix_scripts_restore_original_data():
    original = Embryo.for_board("T3:gata4").sample(1000)
    adata = original[:, ::-1].copy()
    adata.var_names = adata.var_names.str.upper()
    changes = vecheck.fix(save(adata, Path("a.h5ad")), "b.h5ad", "T3:gata4").changes
    namespace = {"vecheck": vecheck, "adata": adata}
    exec("\n".join(change.script for change in changes), namespace)
    assert namespace["adata"].to_df().equals(original.to_df())


def test_fix_ignores_stale_gene_column():
    adata = make_valid_prediction()[:, ::-1].copy()
    adata.var_names = adata.var_names.str.upper()
    adata.var["symbol"] = SMALL_EMBRYO.genes
    assert vecheck.fix(save(adata, Path("a.h5ad")), "b.h5ad", make_small_contract()).report.verdict == "valid"
    assert np.array_equal(read_adata().X, make_valid_prediction().X)


def test_fix_reorders_symbols_from_panel_column():
    adata = make_valid_prediction()[:, ::-1].copy()
    adata.var["symbol"] = adata.var_names
    adata.var_names = ENSEMBL_IDS
    report = vecheck.check(save(adata, Path("a.h5ad")), make_small_contract())
    assert "adata.var['symbol']" in report.findings[0].message
    assert vecheck.fix("a.h5ad", "b.h5ad", make_small_contract()).report.verdict == "valid"
    assert np.array_equal(read_adata().X, make_valid_prediction().X)


def test_fix_does_not_choose_between_conflicting_columns():
    adata = make_valid_prediction()
    adata.var["old"] = SMALL_EMBRYO.genes
    adata.var["new"] = SMALL_EMBRYO.genes[::-1]
    adata.var_names = ENSEMBL_IDS
    repair = vecheck.fix(save(adata, Path("a.h5ad")), "b.h5ad", make_small_contract())
    assert repair.report.codes == {"genes-identifiers"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column_counts", "expected_keys"),
    [
        ({"spatial": 3, "X_pca": 30, "X_umap": 3}, ["spatial_3D"]),
        ({"spatial": 2, "X_pca": 30}, ["spatial"]),
        ({"spatial": 3, "aligned": 3}, ["aligned", "spatial"]),
        ({"X_umap": 3}, []),
    ],
)
def test_fix_renames_only_unambiguous_coordinates_and_retains_candidates(column_counts, expected_keys):
    adata = make_valid_prediction()
    rng = np.random.default_rng(0)
    adata.obsm = {key: rng.random((120, column_count)) for key, column_count in column_counts.items()}
    report = vecheck.fix(save(adata, Path("a.h5ad")), "b.h5ad", make_small_contract(), allow="strip").report
    assert (sorted(read_adata().obsm), report.accepted) == (expected_keys, expected_keys == ["spatial_3D"])


def test_fix_retains_unused_categories_and_colors():
    adata = make_valid_prediction()[:, ::-1].copy()
    adata.obs["embryo"] = adata.obs["embryo"].cat.add_categories(["unused"])
    adata.uns["embryo_colors"] = np.array(["red"] * 7)
    vecheck.fix(save(adata, Path("a.h5ad")), "b.h5ad", make_small_contract())
    assert (len(read_adata().obs["embryo"].cat.categories), len(read_adata().uns["embryo_colors"])) == (7, 7)


@pytest.mark.slow
def test_fix_in_threads_preserves_warning_filters_and_settings():
    save(make_valid_prediction()[:, ::-1], Path("a.h5ad"))
    vecheck.fix("a.h5ad", "b.h5ad", make_small_contract())  # libraries add warning filters on first import

    def get_global_state():
        return (
            list(warnings.filters),
            anndata.settings.remove_unused_categories,
            anndata.settings.allow_write_nullable_strings,
        )

    initial_state = get_global_state()
    with ThreadPoolExecutor(4) as executor:
        verdicts = set(
            executor.map(
                lambda index: vecheck.fix("a.h5ad", f"{index}.h5ad", make_small_contract()).report.verdict, range(12)
            )
        )
    assert (verdicts, get_global_state()) == ({"valid"}, initial_state)


def test_fix_drops_legacy_graph_of_wrong_shape():
    with h5py.File(save(make_valid_prediction()[:, ::-1], Path("a.h5ad")), "r+") as file:
        anndata.io.write_elem(file["uns"], "neighbors", {"distances": np.ones((5, 5))})
        anndata.io.write_elem(file["obsp"], "graph", np.eye(120))
    repair = vecheck.fix("a.h5ad", "b.h5ad", make_small_contract())
    assert (repair.report.verdict, list(read_adata().obsp)) == ("valid", ["graph"])
