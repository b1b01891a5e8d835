"""`contract init`, `export`, `diff` and `show`, and contract inheritance."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import vecheck
from tests.challenges.screens import write_arc_contract
from tests.support import SHARED_DATA_DIRECTORY, requires_shared_data, write_contract
from vecheck.fixtures import Embryo, save
from vecheck.fixtures.recipes import CORRUPTION_RECIPES
from vecheck.schemas import ContractError, built_in_contracts, read_contract

EMBRYO = Embryo(60, density=0.3)
T2_BOARD = "T2:heart:val_extrap"


def load_toml_contract(text, extends=T2_BOARD):
    Path("custom.toml").write_text(f'extends = "{extends}"\nname = "custom"\n{text}', encoding="utf-8")
    return read_contract("custom.toml")


def run_contract_init(run_cli, adata, options=""):
    """Run `contract init` on `adata`, and return the new contract and the command's output."""
    result = run_cli(f"contract init --from {save(adata, Path('stage.h5ad'))} -o new.toml {options}")
    assert result.exit_status == 0, result.stderr
    assert vecheck.check("stage.h5ad", "new.toml").verdict == "valid"
    return read_contract("new.toml"), result.stdout + result.stderr


@pytest.mark.parametrize(
    ("column", "options", "expected_name"),
    [
        ("cell_type", "", "cell_type"),
        ("celltype", "", "celltype"),
        ("Cell Type", "", "Cell Type"),
        ("annotation", "--labels annotation", "annotation"),
        ("annotation", "", None),
    ],
)
def test_contract_init_reports_label_column(run_cli, column, options, expected_name):
    adata = EMBRYO.sample(80)
    adata.obs = adata.obs[["celltype"]].set_axis([column], axis=1)
    contract, output = run_contract_init(run_cli, adata, options)
    assert (f"obs[{expected_name!r}]" if expected_name else "No column of cell types was found") in output
    assert (contract.labels.required, len(contract.labels.vocabulary)) == ((True, 8) if expected_name else (False, 0))
    assert contract.labels.column == (expected_name or "cell_type")


@pytest.mark.parametrize(
    ("key", "options", "expected_name"),
    [
        ("spatial", f"-c {T2_BOARD}", "spatial"),
        ("where", "--coordinates where", "where"),
        ("X_pca", f"-c {T2_BOARD}", None),
    ],
)
def test_contract_init_reports_coordinates_key(run_cli, key, options, expected_name):
    adata = EMBRYO.sample(80)
    adata.obsm = {key: adata.obsm["spatial_3D"]}
    contract, output = run_contract_init(run_cli, adata, options)
    assert (f"obsm[{expected_name!r}]" if expected_name else "No coordinates of three or more columns") in output
    assert (contract.coordinates.key, contract.coordinates.required) == (
        expected_name or "spatial_3D",
        bool(expected_name),
    )


@pytest.mark.parametrize(("option", "expected_choice"), [("--labels", "celltype"), ("--coordinates", "spatial_3D")])
def test_contract_init_lists_choices_for_missing_name(run_cli, option, expected_choice):
    result = run_cli(f"contract init --from {save(EMBRYO.sample(80), Path('a.h5ad'))} -o new.toml {option} nothing")
    assert (result.exit_status, expected_choice in result.stderr, Path("new.toml").exists()) == (2, True, False)


@pytest.mark.slow
@pytest.mark.parametrize("base_expression", ["", "values = 'counts'\nmax_total = 1_000_000", "target_sum = 500"])
@pytest.mark.parametrize("target_sum", [None, 10_000, 12_000, 1_000_000])
def test_contract_init_takes_scale_from_stage_for_any_base(run_cli, base_expression, target_sum):
    load_toml_contract(f"[expression]\n{base_expression}", "T1")
    adata = EMBRYO.sample(80, raw=True)
    adata.X.data = np.log1p(np.expm1(adata.X.data) * target_sum / 1e4) if target_sum else adata.layers["raw"].data
    contract = run_contract_init(run_cli, adata, "-c custom.toml")[0]
    assert (contract.expression.values, contract.severity) == ("log1p" if target_sum else "counts", {})
    assert target_sum in (None, contract.expression.target_sum)


def try_contract_init(run_cli, path):
    """Return whether `contract init` succeeds on `path`. If it does, assert that the contract accepts `path`."""
    result = run_cli(f"contract init -o new.toml --force -c {T2_BOARD} --from", path)
    if result.exit_status == 0:
        assert vecheck.check(path, "new.toml").accepted, path
    return result.exit_status == 0


@pytest.mark.slow
@pytest.mark.parametrize("recipe_prefix", ["labels", "scale", "raw", "coords", "cells"])
def test_contract_init_accepts_corrupted_source_stage(run_cli, recipe_prefix):
    rejected_codes = set()
    recipes = {
        recipe.expected_codes: recipe for name, recipe in CORRUPTION_RECIPES.items() if name.startswith(recipe_prefix)
    }
    for index, recipe in enumerate(recipes.values()):
        path = Path(f"{index}.h5ad")
        recipe.write_file(path)
        rejected_codes |= set() if try_contract_init(run_cli, path) else recipe.expected_codes
    assert rejected_codes <= {"scale-centred", "values-negative", "raw-shape", "coords-nonfinite"}


@requires_shared_data
def test_contract_init_accepts_real_stage(run_cli):
    assert try_contract_init(run_cli, SHARED_DATA_DIRECTORY / "real/heart_spots.h5ad")


def test_read_contract_drops_inherited_anchors_for_another_panel():
    assert read_contract(write_contract(EMBRYO.genes, T2_BOARD)).scoring.anchors == {}
    assert len(read_contract(write_contract(read_contract(T2_BOARD).genes.names, T2_BOARD)).scoring.anchors) == 8
    anchors_toml = "[scoring.anchors]\nmmd_u = { floor = 1, ceiling = 0 }"
    assert list(read_contract(write_contract(EMBRYO.genes, T2_BOARD, anchors_toml)).scoring.anchors) == ["mmd_u"]


@pytest.mark.parametrize(("other_metric", "penalized_metrics"), [("mmd_u", None), ("neighborhood_mmd", ("d2_shape",))])
def test_read_contract_drops_anchors_and_penalty_of_unranked_metrics(other_metric, penalized_metrics):
    weights = "".join(f"{name} = {{ weight = 0.5, better = 'lower' }}\n" for name in ("d2_shape", other_metric))
    scoring = load_toml_contract(f"[scoring.metrics]\n{weights}").scoring
    assert (set(scoring.anchors), scoring.gate and scoring.gate.metrics) == (
        {"d2_shape", other_metric},
        penalized_metrics,
    )


def test_read_contract_merges_cell_groups_by_key():
    Path("base.toml").write_text('extends = "T1"\nname = "base"\n[cells.per]\nby = ["a"]\nmin = 4\nmax = 9')
    group_range = load_toml_contract("[cells.per]\nmin = 2", "base.toml").cells.per
    assert (group_range.by, group_range.min, group_range.max) == (("a",), 2, 9)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[scoring.metrics]\nmmd = { weight = 1, better = 'lower' }", "there is no metric 'mmd'; use one of de_score"),
        ("[scoring]\nmetrics = 3", "scoring.metrics: the value should be a table"),
        ("version = 2027.1", "version: the value should be a valid string"),
        ("[expression]\nvalues = 'count'", "'log1p' or 'counts'"),
        ("[expression]\nmax_total = 5", 'set values = "counts"'),
        ("[obs.a]\ncomplete = true", "obs.a: complete needs a list"),
        ("[obs.a]\nvalue = ['a']", "obs.a.value: unknown key; you may mean 'values'"),
        ("[obs.a]\nvalues = ['a']\nfile = 'a.txt'", "give either values, or a path"),
        ("[obs.a]\nfile = 'a.txt'", "obs.a.file: Cannot read a.txt"),
        ("[obs]\na = ['x']", "obs.a: the value should be a table"),
        ("[cells.per]\nmin = 2", "cells.per.by: this key is required"),
        ("[cells.per]\nby = ['a']\nmost = 2", "cells.per.most: unknown key; use one of min, max, by"),
        ("[cells.per]\nby = 'a'", "cells.per.by: the value should be a list"),
        ("[coordinates]\nkey = 'obsm/xyz'", "coordinates.key: a name cannot contain a slash"),
    ],
)
def test_read_contract_error_names_invalid_key(text, expected_message):
    with pytest.raises(ContractError, match=r"custom\.toml") as error:
        load_toml_contract(text)
    assert expected_message in str(error.value)


def test_read_contract_strips_whitespace_from_entries():
    contract = load_toml_contract(
        '[labels]\nvocabulary = [" Blood", "NCC\\u00a0"]\nadd = ["V-CM\\t"]\n[obs.day]\nvalues = [" a ", 2]'
    )
    assert (contract.labels.vocabulary, contract.obs["day"].values) == (("Blood", "NCC", "V-CM"), ("a", "2"))


@pytest.mark.parametrize(
    "data",
    [
        b"ADNP\nTBX5",
        b'n_cells,target_gene,remarks\n400,ADNP,"a, b"\n,,\n400, TBX5\n',
        b"target_gene;n_cells\nADNP;400\nTBX5;400",
        b"target_gene\tn_cells\nADNP\t400\nTBX5\t400",
        b"\xef\xbb\xbftarget_gene\r\nADNP\r\n\r\nTBX5 \r\nADNP\r\n",
        b'Perturbations of 2026\n\n"Target Gene"\n"ADNP";\n"TBX5";\n;\n',
    ],
)
def test_read_value_list_reads_common_formats(data):
    Path("list.csv").write_bytes(data)
    assert load_toml_contract('[obs.target_gene]\nfile = "list.csv"').obs["target_gene"].values == ("ADNP", "TBX5")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "gene\nADNP",
        "Our list\nADNP",
        "ADNP,400",
        "ADNP\n1-Mar",
        "# a note\nADNP",
        "```\nADNP\n```",
        "target_gene\nADNP,400",
        'target_gene\n"AD\nNP"',
    ],
)
def test_read_value_list_rejects_ambiguous_list(text):
    Path("list.csv").write_text(text)
    with pytest.raises(ContractError, match="one value on"):
        load_toml_contract('[obs.target_gene]\nfile = "list.csv"')


@pytest.mark.parametrize("last_row", ["Total,800", "TOTAL:,800", "Grand Total,800", "Total (2),"])
def test_read_value_list_rejects_totals_row(last_row):
    Path("list.csv").write_text(f"target_gene,cells\nADNP,400\nTBX5,400\n{last_row}\n")
    with pytest.raises(ContractError, match="a total"):
        load_toml_contract('[obs.target_gene]\nfile = "list.csv"')
    Path("list.csv").write_text("target_gene,cells\nADNP,400\nTotal knockout,400\n")
    assert load_toml_contract('[obs.target_gene]\nfile = "list.csv"').obs["target_gene"].values == (
        "ADNP",
        "Total knockout",
    )


def export_and_reload(run_cli, name, options=""):
    """Export a contract, move the directory as a recipient would, and load the contract from there."""
    assert run_cli(f"contract export {name} -o exported {options}").exit_status == 0
    [path] = Path(shutil.move("exported", "received")).glob("*.toml")
    assert run_cli(f"contract diff {name} {path}")[:2] == (
        0,
        "The contracts agree: they give the same verdicts and scores.\n",
    )
    return read_contract(path)


@pytest.mark.parametrize(
    "board", [board for board in built_in_contracts() if board.genes.names], ids=lambda board: board.name
)
def test_contract_export_round_trips_built_in_board(run_cli, board):
    copy = export_and_reload(run_cli, board.name)
    assert (copy.compute_sha256(), copy.genes.names, copy.model_dump()) == (
        board.compute_sha256(),
        board.genes.names,
        board.model_dump(),
    )


def test_contract_export_is_self_contained(run_cli):
    path = write_arc_contract(["A", "B"], ["ADNP", "β-catenin"])
    path.write_text(path.read_text() + 'version = "2026.1"')
    original = read_contract("arc.toml")
    copy = export_and_reload(run_cli, "arc.toml")
    assert (copy.compute_sha256(), copy.version, copy.obs) == (original.compute_sha256(), "2026.1", original.obs)
    assert {path.parent.name for path in copy.files_read} == {"received"}


def test_contract_export_requires_gene_names_and_preserves_edited_file(run_cli):
    genes = read_contract(write_contract(EMBRYO.genes)).genes
    original = load_toml_contract(f'[genes]\ncount = 60\nsha256 = "{genes.sha256}"')
    result = run_cli("contract export custom.toml -o exported")
    assert (result.exit_status, "--genes" in result.stderr, Path("exported").exists()) == (2, True, False)
    assert (
        export_and_reload(run_cli, "custom.toml", "--genes contract.txt").compute_sha256() == original.compute_sha256()
    )
    command = "contract export custom.toml -o received --genes contract.txt"
    assert run_cli(command).exit_status == 0
    edited_text = Path("received/custom.toml").read_text() + "# user edit"
    Path("received/custom.toml").write_text(edited_text)
    assert (run_cli(command).exit_status, Path("received/custom.toml").read_text()) == (2, edited_text)


def test_contract_diff_lists_changes(run_cli):
    write_contract(["A", "B", "C"], "T1", "[obs.batch]\nvalues = ['a', 'b']", "old")
    write_contract(["A", "B", "D"], "T1", "[obs.batch]\nvalues = ['b', 'c']\n[obs.day]\n[raw]\nrequired = true", "new")
    result = run_cli("contract diff old.toml new.toml --format json")
    changes = {change["key"]: (change["old"], change["new"]) for change in result.json["changes"]}
    assert (result.exit_status, result.json["agree"], bool(changes.pop("genes.sha256"))) == (1, False, True)
    assert changes == {
        "name": ("old", "new"),
        "obs.batch.values": (["a"], ["c"]),
        "obs.day": (None, {"values": [], "complete": False}),
        "raw.required": (False, True),
        "genes.names": (["C"], ["D"]),
    }
    assert "genes.names: removed 'C'; added 'D'" in run_cli("contract diff old.toml new.toml").stdout


def test_contract_diff_ignores_descriptions_but_not_gene_order(run_cli):
    load_toml_contract('description = "Other words"\nversion = "2"')
    assert run_cli(f"contract diff {T2_BOARD} custom.toml").exit_status == 0
    write_contract(["A", "B"], name="old")
    write_contract(["B", "A"], name="new")
    result = run_cli("contract diff old.toml new.toml")
    assert (result.exit_status, "genes.sha256" in result.stdout) == (1, True)
    assert run_cli("contract diff old.toml absent.toml").exit_status == 2


def test_contract_show_prints_version_hash_and_as_of_date(run_cli):
    for board in built_in_contracts():
        output = run_cli(f"contract show {board.name}").stdout
        assert (board.compute_sha256() in output, "2026" in output) == (True, True)
        assert ("reported, as of 2026-10-28" in output) == (board.source == "reported")
    assert run_cli("contract show T1:test --format json").json["as_of"] == "2026-10-28"


def test_contract_export_omits_private_anchors_by_default(run_cli):
    original = load_toml_contract("[scoring.anchors]\nmmd_u = { floor = 0.123456, ceiling = 0.001 }")
    result = run_cli("contract export custom.toml -o exported")
    exported = read_contract("exported/custom.toml")
    assert "0.123456" not in Path("exported/custom.toml").read_text() + result.stdout + result.stderr
    assert all(text in result.stdout + result.stderr for text in ("--with-anchors", exported.compute_sha256()))
    assert (exported.scoring.anchors, exported.scoring.metrics) == ({}, original.scoring.metrics)
    run_cli("contract export custom.toml -o exported --with-anchors")
    assert read_contract("exported/custom.toml").compute_sha256() == original.compute_sha256()


@pytest.mark.parametrize("base_name", ["T3:gata4", T2_BOARD])
def test_contract_init_keeps_task_without_coordinates(run_cli, base_name):
    adata = EMBRYO.sample(80)
    adata.obsm = {}
    contract, _ = run_contract_init(run_cli, adata, f"-c {base_name}")
    assert (contract.task, contract.coordinates.required) == (base_name[:2], False)
    assert vecheck.standing({"T1:val": 60, "new.toml": 70}).overall == 130


def test_contract_init_ranks_expression_metrics_without_coordinates(run_cli):
    adata = EMBRYO.sample(80)
    adata.obsm = {}
    contract, _ = run_contract_init(run_cli, adata, f"-c {T2_BOARD}")
    assert set(contract.scoring.metrics) == {"de_score", "de_direction", "mmd_u", "variogram"}


@pytest.mark.parametrize(("embryo", "expected"), [(EMBRYO, None), (Embryo.for_board("T3:gata4"), "Gata4")])
def test_contract_init_keeps_knockout_only_if_stage_has_gene(run_cli, embryo, expected):
    assert run_contract_init(run_cli, embryo.sample(80), "-c T3:gata4")[0].knockout == expected


def test_metrics_all_succeeds_for_spatial_task_without_coordinates(run_cli):
    adata = EMBRYO.sample(80)
    adata.obsm = {}
    run_contract_init(run_cli, adata, "-c T3:gata4")
    result = vecheck.metrics(adata, EMBRYO.sample(80, 10.5), EMBRYO.sample(80, 8.5), "new.toml", all=True)
    assert (result.metrics["mmd_u"] is None, result.metrics.get("d2_shape")) == (False, None)


def test_contract_init_keeps_excluded_stages_only_with_same_panel(run_cli):
    contract, output = run_contract_init(run_cli, EMBRYO.sample(80), f"-c {T2_BOARD}")
    assert (contract.scoring.excluded_stages, "excluded stages were left out" in output) == ((), True)
    board = read_contract(T2_BOARD)
    contract, _ = run_contract_init(run_cli, Embryo.for_board(board).sample(80), f"-c {T2_BOARD}")
    assert contract.scoring.excluded_stages == board.scoring.excluded_stages
