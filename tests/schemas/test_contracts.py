import json
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest
from pydantic import ValidationError

import vecheck
from tests.support import REPOSITORY_ROOT, SHARED_DATA_DIRECTORY, requires_shared_data, run_subprocess
from vecheck.fixtures import Embryo, save
from vecheck.schemas import ContractError, built_in_contracts, read_contract

BOARDS = {
    "T1": ("807549e15be01989", 32285, 1000, 5118),
    "T1:val": ("807549e15be01989", 32285, 1000, 5118),
    "T1:test": ("807549e15be01989", 32285, 638, 5118),
    "T2:embryo:val_interp": ("f8a2aaa79bf32cfb", 498, 583, 5000),
    "T2:embryo:test_interp": ("68d63317ac18edac", 497, 1000, 5000),
    "T2:heart:val_interp": ("a9a553108e19acb6", 500, 1000, 17616),
    "T2:heart:val_extrap": ("a9a553108e19acb6", 500, 1000, 25179),
    "T2:heart:test_extrap": ("a9a553108e19acb6", 500, 1000, 34641),
    "T3:gata4": ("a9a553108e19acb6", 500, 1000, 7449),
    "T3:bcatenin": ("a9a553108e19acb6", 500, 1000, 7449),
}


def load_toml_contract(text):
    Path("custom.toml").write_text(text)
    return vecheck.load_contract("custom.toml")


def test_built_in_contracts_match_official_boards():
    assert {
        contract.name: (contract.genes.sha256, contract.genes.count, contract.cells.min, contract.cells.max)
        for contract in built_in_contracts()
    } == BOARDS
    assert read_contract("t1:VAL").name == "T1:val"


def test_contract_is_frozen():
    with pytest.raises(ValidationError):
        read_contract("T1").cells.min = 1


def test_schemas_package_imports_neither_numpy_nor_h5py():
    code = "import sys, vecheck.schemas as s; s.read_contract('T1'); print({'numpy', 'h5py'} & set(sys.modules))"
    assert run_subprocess(sys.executable, "-c", code).stdout == "set()\n"


def test_load_contract_inherits_and_overrides_tables():
    Path("genes.txt").write_text("A\nB\n")
    contract = load_toml_contract(
        'extends = "T1"\nname = "x"\n[genes]\nfile = "genes.txt"\n[cells]\nmax = 4000\n[labels]\nvocabulary = ["Q"]'
    )
    assert (contract.genes.names, contract.cells.min, contract.cells.max) == (("A", "B"), 1000, 4000)
    assert (contract.labels.vocabulary, contract.labels.closed, contract.expression.enforce) == (("Q",), True, True)
    extended_labels = load_toml_contract('extends = "T1"\nname = "x"\n[labels]\nadd = ["Somite"]').labels
    assert (len(extended_labels.vocabulary), extended_labels.closed) == (29, False)
    replaced_genes = load_toml_contract(
        'extends = "T3:gata4"\nname = "x"\n[genes]\ncount = 40\nsha256 = "0123456789abcdef"'
    ).genes
    assert (replaced_genes.names, replaced_genes.order_free_sha256) == (None, None)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[cells]\nmaxx = 3", "cells.maxx: unknown key; you may mean 'max'"),
        ("[Cells]\nmax = 3", "Cells: unknown key; you may mean 'cells'"),
        ("[cells]\nmax = 3", "min (1,000) is above max (3)"),
        ('[cells]\nmax = "many"', "cells.max: the value should be a valid integer"),
        ("[genes]\ncount = 3", "genes.sha256: this key is required"),
        ('[genes]\nfile = "absent.txt"', "Cannot read absent.txt"),
        ("[scoring.metrics]\nde_score = { weight = 0.5, better = 'higher' }", "weights add up to 0.5"),
        ("[scoring.anchors]\nde_score = { flor = 0, ceiling = 1 }", "you may mean 'floor'"),
        ('[severity]\ngenes-ordr = "note"', "no rule has this code"),
        ('[severity]\ngenes-order = "note"', "the scorer refuses such a file"),
        ("[cells", "not valid TOML"),
    ],
)
def test_load_contract_error_names_file_key_and_remedy(text, expected_message):
    with pytest.raises(ContractError, match=r"custom\.toml") as error:
        load_toml_contract(f'extends = "T1"\nname = "x"\n{text}')
    assert expected_message in str(error.value)


def test_load_contract_rejects_cyclic_extends():
    with pytest.raises(ContractError, match="cycle"):
        load_toml_contract('extends = "custom.toml"\nname = "x"')


@pytest.mark.slow
@pytest.mark.parametrize("name", BOARDS)
def test_contract_show_toml_loads_and_matches_json_schema(run_cli, name):
    text = run_cli(f"contract show {name} --format toml").stdout
    schema = run_cli("contract show --format schema").json
    jsonschema.validate(tomllib.loads(text), schema)
    jsonschema.validate(
        tomllib.loads((REPOSITORY_ROOT / "schemas/contracts" / f"{name.replace(':', '_')}.toml").read_text()), schema
    )
    excluded_keys = {"name", "source", "phase", "version", "as_of"}
    assert load_toml_contract(text).model_dump(exclude=excluded_keys) == read_contract(name).model_dump(
        exclude=excluded_keys
    )


def test_contract_init_pins_genes_cell_count_and_vocabulary(run_cli):
    adata = Embryo(60).sample(80)
    save(adata, Path("released.h5ad"))
    assert run_cli("contract init --from released.h5ad --output custom.toml").exit_status == 0
    assert vecheck.check("released.h5ad", "custom.toml").verdict == "valid"
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories({"Blood": "JCF"})
    report = vecheck.check(adata[1:, ::-1], "custom.toml")
    assert {finding.code for finding in report.findings if finding.severity == "error"} == {
        "cells-count",
        "genes-order",
        "labels-unknown",
    }
    assert run_cli("contract init --from released.h5ad --output released.h5ad").exit_status == 2


def test_contract_import_defaults_to_built_in_board(run_cli):
    new_entry = {"task": "T2", "n_genes": 7, "genes_sha256": "0123456789abcdef", "max_cells": 9, "colour": "red"}
    Path("index.json").write_text(json.dumps({"T1:test": {"max_cells": 4000}, "../T2:new": new_entry}))
    assert run_cli("contract import index.json --output boards").exit_status == 0
    built_in_board, new_board = (read_contract(Path("boards", name)) for name in ("T1_test.toml", "_T2_new.toml"))
    assert (built_in_board.cells.min, built_in_board.cells.max, built_in_board.genes.count) == (638, 4000, 32285)
    assert (new_board.genes.count, new_board.coordinates.required, new_board.scoring.anchors) == (7, True, {})


@pytest.mark.parametrize(
    "text", ["<html>403</html>", "[]", '{"T9": {}}', '{"T1:val": {"min_cells": "x"}}', "[" * 10**5]
)
def test_contract_import_writes_nothing_for_invalid_index(run_cli, text):
    Path("index.json").write_text(text)
    result = run_cli("contract import index.json --output boards")
    assert (result.exit_status, "index.json" in result.stderr, Path("boards").exists()) == (2, True, False)


@requires_shared_data
def test_contract_import_of_official_index_matches_built_in_boards(run_cli):
    run_cli("contract import --output boards", SHARED_DATA_DIRECTORY / "challenge/index.json")
    imported = [read_contract(path) for path in Path("boards").iterdir()]
    assert len(imported) == 5
    for board in imported:
        excluded_keys = {"description", "source", "phase", "version"}
        assert board.model_dump(exclude=excluded_keys) == read_contract(board.name).model_dump(exclude=excluded_keys)


def test_contract_import_backs_up_edited_contract(run_cli):
    Path("index.json").write_text('{"T1:val": {}}')
    Path("T1_val.toml").write_text("# user edit")
    run_cli("contract import index.json --output .")
    assert (Path("T1_val.toml.1").read_text(), read_contract("T1_val.toml").name) == ("# user edit", "T1:val")


def test_load_contract_returns_independent_copy():
    for contract in (vecheck.load_contract("T1"), *built_in_contracts()):
        contract.severity["population-empty"] = "error"
        contract.scoring.anchors.clear()
    assert (read_contract("T1").severity, len(read_contract("T1").scoring.anchors)) == ({}, 4)


@pytest.mark.parametrize("output_format", ["text", "json", "html", "junit", "github"])
def test_check_report_names_custom_contract_file(run_cli, output_format):
    Path("lax.toml").write_text('extends = "T3:gata4"\nname = "T3:gata4"\n[cells]\nmin = 1')
    Path("pyproject.toml").write_text('[tool.vecheck]\ncontract = "lax.toml"')
    save(Embryo.for_board("T3:gata4").sample(50), Path("a.h5ad"))
    assert "lax.toml" in run_cli(f"check a.h5ad --format {output_format}").stdout


@pytest.mark.parametrize(
    ("text", "is_error"),
    [
        ('[project]\ndependencies = ["vecheck"]\nurls = {\n a = 1,\n}', False),
        ("[tool.other\n", False),
        ("[tool.vecheck]\ncontract = ", True),
        ("[tool]\nvecheck.contract = ", True),
        ('[ "tool" . "vecheck" . paths ]\n"a" = ', True),
    ],
)
def test_project_settings_parse_pyproject_only_if_it_configures_vecheck(run_cli, text, is_error):
    Path("pyproject.toml").write_text(text)
    assert (run_cli("contract show T1").exit_status == 2) == is_error
