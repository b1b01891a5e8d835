"""For every corpus file: a suggested command removes its finding, and each script reproduces its step."""

import json
from pathlib import Path

import pytest

import vecheck
from tests.repair.hints import ALL_STEPS, assert_scripts_match_fix, parse_fix_arguments, run_fix_command
from tests.support import SHARED_DATA_DIRECTORY, requires_shared_data

CORPUS = (
    json.loads((SHARED_DATA_DIRECTORY / "corpus/expected.json").read_text()) if SHARED_DATA_DIRECTORY.is_dir() else {}
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@requires_shared_data
@pytest.mark.parametrize("file_name", CORPUS)
def test_fix_hints_resolve_corpus_findings(run_cli, file_name):
    entry = CORPUS[file_name]
    Path("custom.toml").write_text(
        f'extends = "T1"\nname = "corpus"\n[genes]\ncount = {entry["genes"]}\nsha256 = "{entry["genes_sha256"]}"\n'
        "[cells]\nmin = 1\nmax = 100000"
    )
    path = SHARED_DATA_DIRECTORY / "corpus" / file_name
    contract = vecheck.load_contract("custom.toml")
    report = vecheck.check(path, contract)
    codes_by_command = {}
    for finding in report.findings:
        codes_by_command.setdefault(parse_fix_arguments(finding), set()).add(finding.code)
    for arguments, codes in codes_by_command.items():
        assert not arguments or codes.isdisjoint(run_fix_command(run_cli, arguments).report.codes)
    repair = vecheck.fix(path, "copy.h5ad", contract, allow=ALL_STEPS)
    assert_scripts_match_fix(path, report, repair, contract)
    assert repair.output or entry["expect"] != "accepted"
