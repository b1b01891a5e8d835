from pathlib import Path

import pytest

import vecheck
from tests.support import SHARED_DATA_DIRECTORY, get_codes_except_portability, get_finding, requires_shared_data
from vecheck.fixtures import Embryo, save
from vecheck.schemas import ContractError, Genes

GENE_NAMES = ["Gata4", "March1", "Sept2", "Sept2.1", "Nkx2-5"]


@pytest.fixture(autouse=True)
def write_fingerprint_only_contract():
    Path("custom.toml").write_text(f'name = "x"\n[genes]\ncount = 5\nsha256 = "{Genes.from_names(GENE_NAMES).sha256}"')


@pytest.mark.parametrize(
    "text",
    [
        "\r\n".join(GENE_NAMES),
        "\r".join(GENE_NAMES),
        "\ufeff" + "\n\n".join(f" {name} " for name in GENE_NAMES),
        "Panel of 2026\n\ngene\n" + "\n".join(GENE_NAMES),
        ",x\n" + "\n".join(f'"{index}","{name}"' for index, name in enumerate(GENE_NAMES)),
        "\n".join(f"{name};;" for name in GENE_NAMES) + "\n;;",
        ", ".join(GENE_NAMES),
    ],
)
def test_load_contract_reads_common_gene_list_formats(text):
    Path("panel.txt").write_text(text, newline="")
    assert list(vecheck.load_contract("custom.toml", "panel.txt").genes.names) == GENE_NAMES


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("\n".join(GENE_NAMES).encode("utf-16"), "not UTF-8"),
        ("\n".join(GENE_NAMES).replace("March1", "1-Mar").encode(), "dates"),
        ("\n".join(GENE_NAMES[1:]).encode(), "4 names"),
    ],
)
def test_load_contract_explains_mismatched_gene_list(data, cause):
    Path("panel.txt").write_bytes(data)
    with pytest.raises(ContractError, match=cause):
        vecheck.load_contract("custom.toml", "panel.txt")


@pytest.mark.parametrize("text", ["gene\nA\nB", "My panel\nA", "A,1\nB,2", "A\nA", "A\n1-Mar", ""])
def test_read_panel_list_rejects_ambiguous_list(text):
    Path("panel.txt").write_text(text)
    Path("custom.toml").write_text('name = "x"\n[genes]\nfile = "panel.txt"')
    with pytest.raises(ContractError, match=r"panel\.txt"):
        vecheck.load_contract("custom.toml")


def test_genes_add_lets_reports_name_genes(run_cli):
    adata = Embryo(GENE_NAMES, density=0.9).sample(30)
    save(adata, Path("released.h5ad"))
    assert "genes-mismatch" in vecheck.check(adata[:, 1:], "custom.toml").codes
    assert run_cli("genes add released.h5ad").exit_status == 2
    assert run_cli("genes add released.h5ad -c custom.toml").exit_status == 0
    assert "'Gata4' (column 0)" in get_finding(vecheck.check(adata[:, 1:], "custom.toml"), "genes-missing").message


@pytest.mark.slow
@requires_shared_data
def test_check_diagnoses_real_t1_panel_from_fingerprints(run_cli):
    panel = SHARED_DATA_DIRECTORY / "challenge/panels/T1__val.genes.txt"
    names = panel.read_text().split()
    adata = Embryo(names, density=0.02).sample(1000)
    assert vecheck.check(adata).verdict == "valid"
    assert get_codes_except_portability(vecheck.check(adata[:, ::-1])) == {"genes-order"}
    panel_names = set(names)
    adata.var_names = [f"{name[:-2]}-1" if name.endswith(".1") and name[:-2] in panel_names else name for name in names]
    assert "suffix -1 where the panel has .1" in get_finding(vecheck.check(adata), "genes-spelling").message
    assert run_cli("genes add", panel).exit_status == 0
    assert "'Sept2-1' for 'Sept2.1'" in get_finding(vecheck.check(adata), "genes-spelling").message
