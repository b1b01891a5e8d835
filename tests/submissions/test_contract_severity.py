import shutil
from pathlib import Path

import pytest

import vecheck
from tests.support import write_contract
from vecheck.platforms.bundle import write_bundle
from vecheck.platforms.evaluate import score_upload
from vecheck.schemas.report import NotScoredError

GROUND_TRUTH = {"target": "target.h5ad", "reference": "reference.h5ad"}
PRIVATE_CASES = [("population-target-cells", "target.h5ad"), ("released-copy", "reference.h5ad")]


def write_strict_contract(embryo, code):
    return write_contract(embryo.genes, "T2:heart:val_extrap", f'[severity]\n{code} = "error"')


def fill_inbox(*paths):
    Path("inbox").mkdir()
    for index, path in enumerate(paths):
        shutil.copy(path, f"inbox/{index}.h5ad")


def assert_message_is_redacted(message):
    assert "is invalid" in message
    assert "The organisers' comparison with their own data refuses this file." in message
    assert [text for text in ("%", "reference", "0.h5ad") if text in message] == []


@pytest.mark.slow
@pytest.mark.parametrize(("code", "upload"), PRIVATE_CASES)
def test_private_severity_rejects_upload_in_every_entry_point(heart_embryo, code, upload):
    contract = write_strict_contract(heart_embryo, code)
    fill_inbox("good.h5ad", upload)
    accepted_file, rejected_file = vecheck.intake("inbox", "results", contract, **GROUND_TRUTH).files
    [local_score] = vecheck.score(upload, contract=contract, **GROUND_TRUTH).files
    assert accepted_file.total > 50
    for file_score in (rejected_file, local_score):
        assert (file_score.verdict, file_score.total, code in file_score.codes) == ("invalid", None, True)
    assert_message_is_redacted(vecheck.participant_message(rejected_file))
    assert_message_is_redacted(Path("results", rejected_file.receipt).with_suffix(".txt").read_text())
    with pytest.raises(NotScoredError):
        vecheck.metrics(upload, contract=contract, **GROUND_TRUTH)

    stage_paths = map(Path, GROUND_TRUTH.values())
    loaded_contract = vecheck.load_contract(contract)
    bundle = write_bundle("codabench", *stage_paths, loaded_contract, Path("bundle"), seeds=1, subsample="auto")
    feedback = score_upload(Path(shutil.copy(upload, "upload.h5ad")), lambda: bundle[1])  # calls check_isolated
    assert feedback.scores == {}
    assert_message_is_redacted(feedback.format_message())


@pytest.mark.slow
def test_intake_rechecks_rejected_upload_when_target_changes(heart_embryo):
    contract = write_strict_contract(heart_embryo, "population-target-cells")
    fill_inbox("target.h5ad")
    verdicts = [
        vecheck.intake("inbox", "results", contract, target=target, reference="reference.h5ad").files[0].verdict
        for target in ("target.h5ad", "good.h5ad")
    ]
    assert verdicts == ["invalid", "valid"]


@pytest.mark.slow
def test_repeat_severity_rejects_later_file_in_intake_and_score(heart_embryo):
    contract = write_strict_contract(heart_embryo, "file-repeat")
    fill_inbox("good.h5ad", "good.h5ad")
    submissions = vecheck.intake("inbox", "results", contract).files
    file_scores = vecheck.score(["inbox/0.h5ad", "inbox/1.h5ad"], contract=contract, **GROUND_TRUTH).files
    assert [file.verdict for file in (*submissions, *file_scores)] == ["valid", "invalid"] * 2
    assert_message_is_redacted(vecheck.participant_message(submissions[1]))


def test_intake_warns_about_severity_that_needs_target(heart_embryo):
    contract = write_strict_contract(heart_embryo, "population-target-cells")
    fill_inbox()
    assert "population-target-cells, which cannot be checked" in vecheck.intake("inbox", "results", contract).notes[0]


def test_scorer_notes_unused_custom_anchors(heart_embryo):
    anchors_toml = "[scoring.anchors]\nmmd_u = { floor = 1, ceiling = 0 }"
    contract = write_contract(heart_embryo.genes, extra_toml=anchors_toml)
    assert "own anchors were not used" in vecheck.Scorer(*GROUND_TRUTH.values(), contract).notes[-1]
