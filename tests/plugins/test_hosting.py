"""Plug-ins in `intake`, `check_isolated` and the bundles."""

import json
import site
import zipfile
from pathlib import Path

import pytest

import vecheck
from tests.platforms.simulators import run_codabench
from tests.plugins.packages import (
    format_metric_source,
    format_rule_source,
    install_with_uv,
    make_prediction,
    write_documented_package,
    write_plugin_contract,
)
from vecheck import plugin_loader
from vecheck.cli import main
from vecheck.fixtures import save
from vecheck.platforms.plugin_wheels import build_plugin_wheels
from vecheck.schemas import ContractError

WHEEL_FILENAME = "vecheck_mylab-1.0-py3-none-any.whl"


@pytest.mark.slow
def test_intake_records_plugin_version_and_rechecks_after_upgrade(install_plugin):
    source = format_rule_source("lab-rule")
    install_plugin(source)
    Path("inbox").mkdir()
    save(make_prediction(), "inbox/a.h5ad")
    [file] = vecheck.intake("inbox", "results", write_plugin_contract("lab")).files
    assert (file.verdict, file.codes) == ("invalid", {"lab-rule"})
    assert json.loads(Path("results", file.receipt).read_text())["report"]["contract_plugins"] == {"lab": "1.0"}
    assert vecheck.intake("inbox", "results").newly_checked == 0

    install_plugin(format_rule_source("lab-rule", "yield from ()"), version="1.1")
    plugin_loader._load_plugin.cache_clear()
    with pytest.raises(ContractError, match=r"requires version 1\.0"):
        vecheck.intake("inbox", "results")
    [file] = vecheck.intake("inbox", "results", "contract.toml").files
    assert (file.verdict, file.contract_plugins) == ("valid", {"lab": "1.1"})


@pytest.mark.slow
def test_check_isolated_hides_metric_error_and_tolerates_printing(install_plugin, ground_truth):
    body = (
        "print('computing'); assert len(inputs.prediction.X) != 200, 'SECRET'\n"
        "    return abs(inputs.prediction.gene_means - inputs.target.gene_means).mean()"
    )
    install_plugin("print('importing')\n" + format_metric_source(body))
    contract = write_plugin_contract("lab", metric="custom")
    result = vecheck.check_isolated(make_prediction(), contract, **ground_truth, subsample=1)
    message = vecheck.participant_message(result)
    assert (result.verdict, "SECRET" in message, "SECRET" in result.notes[0]) == ("unchecked", False, True)
    assert "the plug-in metric custom raised AssertionError" in message


@pytest.mark.slow
def test_bundle_scores_with_its_plugin_wheel(
    documented_site_directory, site_directory, ground_truth, capfd, monkeypatch
):
    contract = write_plugin_contract("mylab", metric="mean_absolute_error")
    options = [f"--{role}={path}" for role, path in ground_truth.items()]
    with monkeypatch.context() as context:
        context.syspath_prepend(documented_site_directory)
        assert (
            main(["platform", "codabench", "--output=bundle", "--subsample=1", f"--contract={contract}", *options]) == 0
        )
        prediction_path = save(make_prediction(donor="D1"), "prediction.h5ad").resolve()
        expected_total = vecheck.Scorer(**ground_truth, contract=contract, subsample=1).score(prediction_path).total
    dockerfile = Path("bundle/Dockerfile").read_text()
    assert f" starting_kit/{WHEEL_FILENAME} " in dockerfile
    assert f" /opt/vecheck/{WHEEL_FILENAME} " in dockerfile
    guide = Path("bundle/starting_kit/README.md").read_text()
    assert f"--with ./{WHEEL_FILENAME} " in guide
    assert "`mean_absolute_error`: Mean absolute difference" in guide
    install_with_uv(site_directory, f"bundle/starting_kit/{WHEEL_FILENAME}")
    view = run_codabench(Path("bundle").resolve(), prediction_path, capfd)
    assert view.scores["total"] == pytest.approx(expected_total, abs=0.01)


@pytest.mark.parametrize("options", [[], ["--editable"]])
def test_build_plugin_wheels_packs_source_without_local_paths(options, site_directory, tmp_path):
    install_with_uv(site_directory, *options, write_documented_package(tmp_path / "mylab"))
    site.addsitedir(str(site_directory))  # reads the .pth file of an editable install
    wheels = build_plugin_wheels(vecheck.load_contract(write_plugin_contract("mylab")))
    Path(WHEEL_FILENAME).write_bytes(wheels[WHEEL_FILENAME])
    with zipfile.ZipFile(WHEEL_FILENAME) as wheel:
        assert sorted(wheel.namelist()) == [
            *(f"vecheck_mylab-1.0.dist-info/{name}" for name in ("METADATA", "RECORD", "WHEEL", "entry_points.txt")),
            "vecheck_mylab/__init__.py",
        ]
