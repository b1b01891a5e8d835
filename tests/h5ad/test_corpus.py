import json
from pathlib import Path

import pytest

import vecheck
from tests.support import SHARED_DATA_DIRECTORY, get_finding, requires_shared_data

pytestmark = requires_shared_data
CORPUS_DIRECTORY = SHARED_DATA_DIRECTORY / "corpus"
EXPECTED_RESULTS = json.loads((CORPUS_DIRECTORY / "expected.json").read_text()) if CORPUS_DIRECTORY.is_dir() else {}


def check_corpus_file(name):
    expected = EXPECTED_RESULTS[name]
    Path("corpus.toml").write_text(
        f'extends = "T1:val"\nname = "corpus"\n'
        f'[genes]\ncount = {expected["genes"]}\nsha256 = "{expected["genes_sha256"]}"\n'
        "[cells]\nmin = 1\nmax = 100000"
    )
    return vecheck.check(CORPUS_DIRECTORY / name, "corpus.toml")


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED_RESULTS)
def test_check_matches_scorer_verdict_on_corpus(name):
    report = check_corpus_file(name)
    expected = EXPECTED_RESULTS[name]
    allowed_verdicts = {
        "accepted": {"valid", "suspect"},
        "invalid": {"invalid"},
        "either": {"valid", "suspect", "invalid"},
    }
    assert report.verdict in allowed_verdicts[expected["expect"]]
    if expected["expect"] == "accepted":
        assert report.matrix.model_dump() == expected["matrix"] | {
            "mean": pytest.approx(expected["matrix"]["mean"], rel=1e-5)
        }


def test_check_detects_scale_of_real_files():
    assert check_corpus_file("public/moscot_temporal.h5ad").verdict == "valid"
    assert check_corpus_file("derived/miloDE_mouse_embryo_E8.5_log2.h5ad").findings[0].code == "scale-log-base"
    assert "adata.raw" in get_finding(check_corpus_file("public/scanpy_pbmc68k_reduced.h5ad"), "scale-centred").hint
