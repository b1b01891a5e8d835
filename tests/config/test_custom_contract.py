"""Every command follows a contract with custom column, layer and obsm names and a custom scale."""

import shlex
import tempfile
from functools import cache
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

import vecheck
from tests.support import get_codes_except_portability, get_finding, write_contract
from vecheck.fixtures import Embryo, save
from vecheck.fixtures.embryo import CELL_TYPES

EMBRYO = Embryo(120, density=0.3)
T2_BOARD = "T2:heart:val_extrap"
CUSTOM_TABLES = f"""
[labels]
column = "annotation"
vocabulary = {list(CELL_TYPES)}
[coordinates]
key = "xyz"
[raw]
layer = "counts"
required = true
[obs.batch]
values = ["a", "b"]
complete = true
[cells.per]
by = ["batch"]
min = 150
max = 200
[scoring]
group_by = []
[expression]
enforce = true
"""
TOML_BY_SCALE = {"10000": "", "100": "target_sum = 100", "1000000": "target_sum = 1e6", "counts": 'values = "counts"'}
BOARD_FILES = {
    "target.h5ad": (900, 10.5, "csc"),
    "reference.h5ad": (700, 9.5, "dense"),
    "good.h5ad": (400, 10.3, None),
}
DEFAULT_NAMES = ("spatial_3D", "cell_type", "'raw'")


def make_adata(scale, cell_count=400, day=10.3, seed=0):
    adata = EMBRYO.sample(cell_count, day, seed=seed, raw=True)
    counts = adata.layers["raw"]
    x = counts.copy()
    if scale != "counts":
        x.data = np.log1p(x.data * np.repeat(float(scale) / counts.sum(axis=1).A1, np.diff(x.indptr)))
    obs = pd.DataFrame({"annotation": adata.obs["cell_type"], "batch": np.resize(["a", "b"], cell_count)})
    return anndata.AnnData(x, obs, adata.var, obsm={"xyz": adata.obsm["spatial_3D"]}, layers={"counts": counts})


@cache
def render_board_file(scale, cell_count, day, layout):
    with tempfile.TemporaryDirectory() as directory:
        return save(make_adata(scale, cell_count, day), Path(directory, "a.h5ad"), layout).read_bytes()


def write_board(scale):
    path = write_contract(EMBRYO.genes, T2_BOARD, CUSTOM_TABLES + TOML_BY_SCALE[scale], "custom")
    path.write_text(f'version = "2027.1"\n{path.read_text()}')
    for name, arguments in BOARD_FILES.items():
        Path(name).write_bytes(render_board_file(scale, *arguments))


parametrize_all_scales = pytest.mark.parametrize("scale", TOML_BY_SCALE)
parametrize_log_and_counts = pytest.mark.parametrize("scale", ["100", "counts"])


@pytest.mark.slow
@parametrize_all_scales
def test_check_accepts_valid_file_with_and_without_stage(scale):
    write_board(scale)
    for against in ([], ["reference.h5ad"]):
        report = vecheck.check("good.h5ad", "custom.toml", against=against)
        assert (report.verdict, report.findings) == ("valid", ())
        assert not [code for skipped in report.skipped for code in skipped.codes]


@pytest.mark.slow
@parametrize_all_scales
def test_check_against_stage_detects_moved_genes_and_wrong_units(scale):
    write_board(scale)
    adata = make_adata(scale)
    adata.X = adata.X[:, np.roll(np.arange(120), 1)]
    adata.layers["counts"] = adata.layers["counts"][:, np.roll(np.arange(120), 1)]
    adata.obsm["xyz"] /= 1000
    report = vecheck.check(adata, "custom.toml", against=["reference.h5ad"])
    assert get_codes_except_portability(report) == {"released-genes-moved", "released-size"}
    assert get_finding(report, "released-size").location == "/obsm/xyz"
    assert not [name for name in DEFAULT_NAMES if name in report.model_dump_json()]


def test_check_rejects_default_element_names():
    write_board("10000")
    report = vecheck.check(EMBRYO.sample(400, raw=True), "custom.toml")
    assert {finding.code: finding.location for finding in report.findings if finding.severity == "error"} == {
        "labels-absent": "/obs/annotation",
        "obs-absent": "/obs/batch",
        "raw-absent": "/layers/counts",
        "coords-absent": "/obsm/xyz",
    }


def _misname_labels(adata):
    adata.obs = adata.obs.rename(columns={"annotation": "Annotation"})


def _respell_label(adata):
    adata.obs["annotation"] = adata.obs["annotation"].cat.rename_categories({"Blood": "blood "})


def _misname_coordinates(adata):
    adata.obsm["spatial"] = adata.obsm.pop("xyz")


def _misname_column(adata):
    adata.obs = adata.obs.rename(columns={"batch": "Batch"})


def _copy_counts_to_x(adata):
    adata.X = adata.layers["counts"].copy()


def _normalize_to_10000(adata):
    adata.X = make_adata("10000").X


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale", "code", "corrupt", "has_fix_command"),
    [
        ("counts", "labels-absent", _misname_labels, True),
        ("counts", "labels-spelling", _respell_label, True),
        ("counts", "coords-absent", _misname_coordinates, True),
        ("counts", "obs-absent", _misname_column, False),
        ("counts", "genes-order", lambda adata: adata[:, ::-1].copy(), True),
        ("counts", "cells-per-group", lambda _: make_adata("counts", 500), True),
        ("counts", "values-fractional", _normalize_to_10000, False),
        ("100", "scale-counts", _copy_counts_to_x, True),
        ("100", "scale-total", _normalize_to_10000, True),
        ("1000000", "scale-total", _normalize_to_10000, True),
    ],
)
def test_hint_script_and_command_produce_valid_file(run_cli, scale, code, corrupt, has_fix_command):
    write_board(scale)
    adata = make_adata(scale)
    adata = corrupt(adata) or adata
    report = vecheck.check(save(adata, Path("a.h5ad")), "custom.toml")
    finding = get_finding(report, code)
    assert (report.verdict, report.codes) == ("invalid", {code})
    assert not [name for name in DEFAULT_NAMES if name in finding.hint + finding.message]

    namespace = {"adata": adata, "np": np, "vecheck": vecheck}
    exec(finding.script, namespace)
    assert get_codes_except_portability(vecheck.check(namespace["adata"], "custom.toml")) == set()
    commands = [shlex.split(line)[1:] for line in finding.hint.splitlines() if line.strip().startswith("vecheck fix")]
    assert len(commands) == has_fix_command
    if has_fix_command:
        assert run_cli("", *commands[0]).exit_status == 0
        if code != "cells-per-group":
            np.testing.assert_allclose(anndata.read_h5ad("fixed-a.h5ad").to_df(), make_adata(scale).to_df(), atol=1e-4)


@parametrize_log_and_counts
def test_fix_strip_keeps_contract_elements(scale):
    write_board(scale)
    adata = make_adata(scale)
    adata.layers["raw"] = adata.X
    adata.obsm["spatial_3D"] = adata.obsm["xyz"]
    assert vecheck.fix(save(adata, Path("a.h5ad")), "b.h5ad", "custom.toml", allow=["strip"]).report.verdict == "valid"
    fixed = anndata.read_h5ad("b.h5ad")
    assert (set(fixed.layers) - {None}, list(fixed.obsm)) == ({"counts"}, ["xyz"])


def test_hint_never_suggests_removing_required_layer():
    write_board("100")
    adata = make_adata("100")
    adata.layers["counts"] = adata.X
    finding = get_finding(vecheck.check(save(adata, Path("a.h5ad")), "custom.toml"), "raw-values")
    assert (finding.location, finding.hint) == ("/layers/counts", "Store the counts in that layer.")


def test_empty_run_message_omits_total_for_counts():
    write_board("counts")
    adata = make_adata("counts")
    adata.X = adata.X.toarray() * (np.arange(120) < 60)
    message = get_finding(vecheck.check(adata, "custom.toml"), "population-empty-run").message
    assert message == "The last 60 genes are zero in every cell."


@pytest.mark.slow
@parametrize_all_scales
@pytest.mark.parametrize(
    "baseline_arguments", ["carry-forward reference.h5ad", "linear E9.5=reference.h5ad E10.5=target.h5ad --to 11"]
)
def test_baseline_has_all_required_elements(run_cli, scale, baseline_arguments):
    write_board(scale)
    result = run_cli(f"baseline {baseline_arguments} -o baseline.h5ad -c custom.toml")
    assert result.exit_status == 0, result
    baseline = anndata.read_h5ad("baseline.h5ad")
    assert baseline.obs["batch"].value_counts().to_dict() == {"a": 200, "b": 200}
    if scale != "counts":
        assert np.median(np.expm1(baseline.to_df()).sum(axis=1)) == pytest.approx(float(scale), rel=0.25)


@pytest.mark.slow
def test_score_is_invariant_to_element_names_and_counts(heart_embryo):
    def compute_totals(contract):
        result = vecheck.score("good.h5ad", "target.h5ad", "reference.h5ad", contract, subsample=0.5)
        return result.files[0].total, result.unchanged

    expected = compute_totals("contract.toml")
    for scale in ("10000", "counts"):
        write_board(scale)
        assert compute_totals("custom.toml") == pytest.approx(expected, abs=0.05)


@pytest.mark.slow
def test_metrics_normalizes_counts_to_contract_target_sum():
    def compute_metrics():
        return vecheck.metrics("good.h5ad", "target.h5ad", "reference.h5ad", "custom.toml", task_page=True)

    write_board("100")
    expected = compute_metrics()
    write_board("counts")
    Path("custom.toml").write_text(Path("custom.toml").read_text() + "\ntarget_sum = 100")
    assert compute_metrics().metrics == pytest.approx(expected.metrics, rel=1e-2, abs=1e-4)
    assert {row.cell_type for row in expected.by_cell_type} == set(CELL_TYPES)


@pytest.mark.slow
@parametrize_log_and_counts
def test_scorer_gives_same_total_for_file_anndata_and_matrix(scale):
    write_board(scale)
    scorer = vecheck.Scorer("target.h5ad", "reference.h5ad", "custom.toml", subsample=0.5)
    adata = make_adata(scale)
    original_x = adata.X.copy()
    results = [scorer.score("good.h5ad"), scorer.score(adata), scorer.score(adata.X, coordinates=adata.obsm["xyz"])]
    assert [result.total for result in results] == pytest.approx([results[0].total] * 3)
    assert results[0].total > scorer.unchanged + 10
    assert ((original_x != adata.X).nnz, {result.verdict for result in results}) == (0, {"valid"})
    adata.obsm["xyz"] *= 3
    attributions = scorer.score(adata, why=True).why
    assert attributions[0].cause == "size"
    assert not [name for name in DEFAULT_NAMES if name in str(attributions)]


@pytest.mark.slow
@parametrize_log_and_counts
def test_backtest_follows_custom_contract(scale):
    write_board(scale)
    stages = {9.5: "reference.h5ad", 10.5: "target.h5ad"}
    [fold] = vecheck.backtest(lambda *_: make_adata(scale), stages, "custom.toml", subsample=0.5).folds
    assert fold.total > fold.baselines["carry-forward"] + 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "key_path"),
    [
        ("check good.h5ad", ["files", 0]),
        ("fix good.h5ad -o fixed.h5ad", ["files", 0]),
        ("baseline carry-forward reference.h5ad -o baseline.h5ad", ["files", 0]),
        ("score good.h5ad --target target.h5ad --reference reference.h5ad --subsample 0.5", ["files", 0]),
        ("metrics good.h5ad --target target.h5ad --reference reference.h5ad", ["report"]),
        ("stage E9", []),
    ],
)
def test_json_report_includes_contract_version_and_hash(run_cli, command, key_path):
    write_board("counts")
    result = run_cli(f"{command} -c custom.toml --format json").json
    contract_json = run_cli("contract show custom.toml --format json").json
    for key in key_path:
        result = result[key]
    assert (result["contract_version"], result["contract_sha256"]) == (
        contract_json["version"],
        contract_json["sha256"],
    )
    assert (contract_json["version"], len(contract_json["sha256"])) == ("2027.1", 64)


@pytest.mark.slow
@parametrize_log_and_counts
def test_html_report_omits_default_element_names(run_cli, scale):
    write_board(scale)
    page = run_cli("check good.h5ad -c custom.toml --against reference.h5ad --format html").stdout
    assert [name for name in (*DEFAULT_NAMES, "10,000") if name in page] == []


@pytest.mark.parametrize(("column", "code"), [("annotation", "labels-absent"), ("batch", "obs-absent")])
def test_check_rejects_unreadable_required_column(column, code):
    write_board("10000")
    adata = make_adata("10000")
    adata.obs[column] = np.ones(adata.n_obs, complex)
    report = vecheck.check(adata, "custom.toml")
    assert (report.verdict, get_codes_except_portability(report)) == ("invalid", {code})


@pytest.mark.parametrize(("column", "code"), [("cell_type", "labels-unknown"), ("lineage", "labels-lineage")])
def test_check_rejects_unreadable_optional_column_with_vocabulary(column, code):
    labels = f"[labels]\nrequired = false\nvocabulary = {list(CELL_TYPES)}\nlineages = ['a']"
    adata = EMBRYO.sample(400)
    adata.obs[column] = np.ones(adata.n_obs, complex)
    report = vecheck.check(adata, write_contract(EMBRYO.genes, extra_toml=labels))
    assert (report.verdict, get_codes_except_portability(report)) == ("invalid", {code})
