"""`vecheck pack`. test_arc_parity.py compares its archive with that of vcc-cli."""

import json
import tarfile
from compression import zstd
from pathlib import Path

import anndata
import h5py
import numpy as np
import pytest
from scipy import sparse

from tests.challenges.screens import simulate_screen, write_matching_contract
from vecheck.challenges.arc import archive
from vecheck.fixtures import save

PREDICTION = simulate_screen(1, contexts="AB")
PACK_COMMAND = "pack p.h5ad -c arc.toml -o p.vcc"


@pytest.fixture(autouse=True)
def write_inputs():
    write_matching_contract(PREDICTION)
    save(PREDICTION, "p.h5ad")


def assert_archive_holds(prediction):
    with tarfile.open("p.vcc") as tar:
        metadata = json.load(tar.extractfile("meta.json"))
        Path("unpacked.h5ad").write_bytes(zstd.decompress(tar.extractfile("pred.h5ad.zst").read()))
    adata = anndata.read_h5ad("unpacked.h5ad")
    assert adata.X.has_canonical_format
    assert metadata["nnz"] == adata.X.nnz == np.count_nonzero(prediction.X)
    np.testing.assert_array_equal(adata.X.toarray(), prediction.X)
    assert adata.obs.to_numpy().tolist() == prediction.obs[["target_gene", "context"]].to_numpy().tolist()
    assert not list(Path().glob(".vecheck-*"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["csr", "csc+gzip", "dense", "dense+gzip"])
def test_pack_preserves_values_across_small_blocks(run_cli, layout, monkeypatch):
    monkeypatch.setattr(archive, "DEFAULT_VALUES_PER_BLOCK", 300)  # below the length of a column
    monkeypatch.setattr(archive, "_DENSE_VALUES_PER_READ", 9000)
    save(PREDICTION, "p.h5ad", layout)
    assert run_cli(PACK_COMMAND).stdout.endswith("Wrote p.vcc.\n")
    assert_archive_holds(PREDICTION)


def test_pack_writes_tiny_matrix(run_cli):
    prediction = simulate_screen(1, perturbations=["G2"], cell_count=2, gene_count=8)
    write_matching_contract(prediction)
    save(prediction, "p.h5ad")
    run_cli(PACK_COMMAND)
    assert_archive_holds(prediction)


def test_pack_sums_duplicates_and_drops_explicit_zeros(run_cli):
    cell_count, gene_count = PREDICTION.shape
    values = np.hstack([PREDICTION.X // 2, PREDICTION.X - PREDICTION.X // 2]).astype(np.int64)
    anndata.AnnData(sparse.csr_matrix(PREDICTION.X), PREDICTION.obs, PREDICTION.var).write_h5ad("p.h5ad")
    arrays = {
        "data": values.ravel(),
        "indices": np.tile(np.arange(gene_count), 2 * cell_count),
        "indptr": np.arange(cell_count + 1) * 2 * gene_count,
    }
    with h5py.File("p.h5ad", "r+") as file:
        for name, array in arrays.items():
            del file["X"][name]
            file["X"][name] = array
    run_cli(PACK_COMMAND)
    assert_archive_holds(PREDICTION)


def test_pack_writes_nothing_for_invalid_file(run_cli):
    save(simulate_screen(1, contexts="AB", control_count=5), "p.h5ad")
    result = run_cli(PACK_COMMAND, "--format", "json")
    assert (result.exit_status, result.json["files"][0]["verdict"]) == (1, "invalid")
    assert "p.vcc was not written" in result.stderr
    assert not Path("p.vcc").exists()


def test_pack_replaces_only_its_own_output(run_cli):
    Path("p.vcc").write_text("notes")
    assert "--force" in run_cli(PACK_COMMAND).stderr
    assert Path("p.vcc").read_text() == "notes"
    assert run_cli(PACK_COMMAND, "--force").exit_status == 0
    first_archive = Path("p.vcc").read_bytes()
    assert run_cli(PACK_COMMAND).exit_status == 0
    assert Path("p.vcc").read_bytes() == first_archive


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [("-c T1:val -o p.vcc", "nothing to pack"), ("-c arc.toml -o p.h5ad --force", "--output must end in .vcc")],
)
def test_pack_rejects_invalid_argument(run_cli, arguments, expected_message):
    result = run_cli(f"pack p.h5ad {arguments}")
    assert result.exit_status == 2
    assert expected_message in result.stderr
