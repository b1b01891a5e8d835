"""Registration and loading of plug-ins, their isolation from other contracts, and their versions."""

import sys
from pathlib import Path

import pytest

import vecheck
from tests.plugins.packages import (
    format_metric_source,
    format_rule_source,
    make_prediction,
    write_distribution,
    write_plugin_contract,
)
from tests.support import run_subprocess
from vecheck import plugin_loader
from vecheck.fixtures import save
from vecheck.rules import RULE_REGISTRY, list_rules
from vecheck.schemas import ContractError, read_contract


def list_plugin_codes(*plugin_names):
    contract = vecheck.load_contract(write_plugin_contract(*plugin_names))
    return [rule.code for rule in list_rules(contract) if rule.code not in RULE_REGISTRY]


def test_check_ignores_plugin_of_other_contract(documented_plugin):
    path = save(make_prediction(), "prediction.h5ad")
    plain_contract = write_plugin_contract(name="plain")
    expected_report = vecheck.check(path, plain_contract)
    assert "vecheck_mylab" not in sys.modules
    assert "mylab-donor" in vecheck.check(path, write_plugin_contract("mylab")).codes
    assert vecheck.check(path, plain_contract).model_dump() == expected_report.model_dump()
    assert expected_report.verdict == "valid"
    with pytest.raises(ContractError, match="there is no metric 'mean_absolute_error'"):
        vecheck.load_contract(write_plugin_contract(metric="mean_absolute_error"))
    with pytest.raises(ContractError, match="no rule has this code"):
        vecheck.load_contract(write_plugin_contract(extra_toml='[severity]\nmylab-donor = "note"\n'))


def test_list_rules_omits_plugin_that_listed_plugin_imports(install_plugin):
    install_plugin(format_rule_source("first-rule"), "first")
    install_plugin("import lab_first\n" + format_rule_source("second-rule"), "second")
    assert list_plugin_codes("second") == ["second-rule"]
    assert list_plugin_codes("first") == ["first-rule"]
    assert list_plugin_codes("second", "first") == ["first-rule", "second-rule"]


def test_list_rules_assigns_submodules_to_innermost_entry_point(site_directory):
    sources = {
        "lab_big/__init__.py": "from lab_big import rules",
        "lab_big/factory.py": "def add_rule(code):\n    register_rule(code, remedy='Fix it.')(len)",
        "lab_big/rules.py": "from lab_big.factory import add_rule\nadd_rule('big-rule')",
        "lab_big/strict.py": "from lab_big.factory import add_rule\nadd_rule('strict-rule')",
    }
    write_distribution(site_directory, "lab_big", sources, {"big": "lab_big", "strict": "lab_big.strict"})
    assert list_plugin_codes("strict") == ["strict-rule"]
    assert list_plugin_codes("big") == ["big-rule"]


def test_load_contract_rejects_rule_outside_entry_module(site_directory):
    sources = {"lab_big/entry.py": "import lab_big.rules", "lab_big/rules.py": format_rule_source("big-rule")}
    write_distribution(site_directory, "lab_big", sources, {"big": "lab_big.entry"})
    for _ in range(2):  # the second attempt imports nothing new
        with pytest.raises(ContractError, match=r"lab_big\.rules registers 'big-rule', but it is outside"):
            list_plugin_codes("big")


def test_load_contract_rejects_duplicate_name_only_within_contract(install_plugin):
    for name in ("first", "second"):
        install_plugin(format_rule_source("same-rule"), name)
        assert list_plugin_codes(name) == ["same-rule"]
    with pytest.raises(ContractError, match="the rule 'same-rule' 2 times"):
        list_plugin_codes("first", "second")


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("import lab_absent", "No module named 'lab_absent'"),
        ("raise SystemExit(0)", "SystemExit: 0"),
        ("", "registers no rule and no metric"),
        (format_rule_source("genes-order"), "'genes-order' is already used by vecheck"),
        (format_rule_source("Lab Rule"), "`code` must be a string that matches"),
        ("register_rule('lab-a', severity='fatal', remedy='Fix it.')", "`severity` of rule 'lab-a' must be one of"),
        ("register_rule('lab-a', remedy='')", "`remedy` of rule 'lab-a'"),
        ("register_rule('lab-a', remedy='Fix it.')(lambda submission: ())", "must have a docstring"),
        ("register_metric('MMD_u')", "already used by vecheck"),
        ("register_metric('total')", "already used by vecheck"),
        ("register_metric(len)", "`name` must be a string"),
    ],
)
def test_check_names_plugin_that_fails_to_load(source, expected_message, install_plugin, run_cli):
    install_plugin(source)
    result = run_cli("check prediction.h5ad -c", write_plugin_contract("lab"))
    assert result.exit_status == 2
    assert "contract.toml: plugins: The plug-in 'lab' cannot be loaded" in result.stderr
    assert expected_message in result.stderr


def test_load_contract_names_missing_plugin(install_plugin):
    install_plugin("")
    with pytest.raises(ContractError, match=r"'absent' is not installed.*Installed plug-ins: lab\."):
        list_plugin_codes("absent")


def test_load_contract_rejects_ambiguous_entry_point(install_plugin, site_directory):
    write_distribution(site_directory, "lab_other", {}, {"lab": "lab_other"})
    install_plugin("")
    with pytest.raises(ContractError, match="Several packages provide the plug-in 'lab': lab_lab, lab_other"):
        list_plugin_codes("lab")


@pytest.mark.parametrize("name", ["./lab", "/tmp/lab", "lab.py", "lab:check", "..", ""])
def test_read_contract_rejects_path_as_plugin(name):
    with pytest.raises(ContractError, match="never a path"):
        read_contract(write_plugin_contract(name))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"metric": "costum"}, "there is no metric 'costum'.*use one of custom, de_score"),
        ({"extra_toml": 'plugins = ["lab"]\n'}, "cells.plugins: unknown key; move it above the first table"),
        ({"extra_toml": '[plugin_versions]\nother = "1"\n'}, "'other' is not listed under plugins"),
        ({"extra_toml": '[plugin_versions]\nlab = "2"\n'}, r"requires version 2 .* but version 1\.0 is loaded"),
    ],
)
def test_load_contract_rejects_invalid_plugin_key(options, expected_message, install_plugin):
    install_plugin(format_metric_source("return 0"))
    with pytest.raises(ContractError, match=expected_message):
        vecheck.load_contract(write_plugin_contract("lab", **options))


def test_compute_sha256_depends_on_plugin_name_and_version(install_plugin):
    hashes = {read_contract(write_plugin_contract()).compute_sha256()}
    for name, version in [("lab", "1.0"), ("lab", "1.1"), ("other", "1.1")]:
        install_plugin("", name, version)
        hashes.add(read_contract(write_plugin_contract(name)).compute_sha256())
    assert len(hashes) == 4


def test_read_contract_inherits_or_replaces_plugins(install_plugin):
    install_plugin("")
    write_plugin_contract("lab", name="installed")
    write_plugin_contract("absent", name="missing")
    Path("child.toml").write_text('extends = "installed.toml"\nname = "child"\n')
    assert read_contract("child.toml").plugin_versions == {"lab": "1.0"}
    Path("child.toml").write_text('extends = "missing.toml"\nname = "child"\nplugins = []\n')
    assert read_contract("child.toml").compute_sha256() == read_contract(write_plugin_contract()).compute_sha256()


def test_load_contract_pins_plugins_of_contract_object(documented_plugin):
    contract = vecheck.load_contract("T3:gata4").model_copy(update={"plugins": ("mylab",)})
    assert vecheck.load_contract(contract).plugin_versions == {"mylab": "1.0"}


def test_contract_export_keeps_hash_and_pins_version(install_plugin, run_cli):
    install_plugin(format_rule_source("lab-rule"))
    contract = vecheck.load_contract(write_plugin_contract("lab"))
    assert "lab 1.0" in run_cli("contract show contract.toml").stdout
    assert run_cli("contract export contract.toml -o kit").exit_status == 0
    assert vecheck.load_contract("kit/contract.toml").compute_sha256() == contract.compute_sha256()
    install_plugin(format_rule_source("lab-rule"), version="1.1")
    plugin_loader._load_plugin.cache_clear()
    with pytest.raises(ContractError, match=r"requires version 1\.0"):
        vecheck.load_contract("kit/contract.toml")


def test_model_dump_omits_plugin_keys_without_plugins():
    assert "plugin" not in read_contract("T1").model_dump_json() + vecheck.check("a.h5ad").model_dump_json()


@pytest.mark.slow
def test_check_without_plugins_imports_no_plugin_code():
    save(make_prediction(), "prediction.h5ad")
    code = (
        f"import sys, vecheck; report = vecheck.check('prediction.h5ad', '{write_plugin_contract()}');"
        "print(report.verdict, [name for name in sys.modules if name.startswith('vecheck.') and 'plugin' in name])"
    )
    assert run_subprocess(sys.executable, "-c", code).stdout == "valid []\n"


@pytest.mark.slow
def test_check_command_restores_numpy_docstrings_for_plugin(install_plugin, site_directory, monkeypatch):
    install_plugin(format_rule_source("lab-docstring", "import numpy; yield Violation('/', numpy.empty.__doc__[:99])"))
    monkeypatch.setenv("PYTHONPATH", str(site_directory))
    path = save(make_prediction(), "prediction.h5ad")
    result = run_subprocess(sys.executable, "-m", "vecheck", "check", path, "-c", write_plugin_contract("lab"))
    assert "empty(shape" in result.stdout
