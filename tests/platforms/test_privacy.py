"""No information about the target leaks to a participant through an error, a stream, a finding or a message."""

import pickle
import shutil
import subprocess
import traceback
from pathlib import Path

import pytest

import vecheck
from tests.platforms.board import EMBRYO, find_sentinels, make_target
from vecheck.platforms.evaluate import ParticipantFeedback
from vecheck.rules import list_rules
from vecheck.schemas import AnchorError, FileScore, Finding
from vecheck.schemas.errors import redact_error
from vecheck.submissions.messages import to_public_report


@pytest.fixture(scope="module")
def scorer(board_directory):
    stage_paths = [board_directory / f"SECRET/{name}.h5ad" for name in ("target", "reference")]
    return vecheck.Scorer(*stage_paths, board_directory / "SECRET/contract.toml", subsample=1)


def score_isolated(board_directory, target="target", subsample=1, **options):
    secret_directory = board_directory / "SECRET"
    return vecheck.check_isolated(
        board_directory / "valid.h5ad",
        secret_directory / "contract.toml",
        target=secret_directory / f"{target}.h5ad",
        reference=secret_directory / "reference.h5ad",
        subsample=subsample,
        **options,
    )


def make_invalid_result(codes, path="model.h5ad", **fields):
    findings = [Finding(code=code, severity="error", location="/", message="SECRET " * 50, hint="") for code in codes]
    return FileScore(path=path, contract="T1", verdict="invalid", findings=findings, **fields)


@pytest.mark.parametrize("error", [AnchorError("SECRET"), OSError(2, "No such file", "SECRET"), MemoryError("SECRET")])
def test_redact_error_hides_cause_after_pickling(error):
    redacted = pickle.loads(pickle.dumps(redact_error(error)))
    assert find_sentinels(f"{redacted} {redacted!r} {redacted.args} {redacted.public}") == []
    assert "SECRET" in redacted.private


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "private_strings"),
    [
        ({"target": "invalid"}, ["SECRET/invalid", "SECRET-cell-3", "SECRET-gene", "-7.12"]),
        ({"subsample": 0.002}, ["1 target"]),
    ],
)
def test_check_isolated_traceback_contains_only_public_message(board_directory, capfd, options, private_strings):
    with pytest.raises(vecheck.VecheckError) as exc_info:
        score_isolated(board_directory, **options)
    output = "".join([*traceback.format_exception(exc_info.value), *capfd.readouterr()])
    for text in private_strings:
        assert text in exc_info.value.private
        assert text not in output
    assert exc_info.value.__context__ is None


def test_check_isolated_rejects_copy_of_target_as_released_stage(board_directory):
    copy_path = shutil.copy(board_directory / "SECRET/target.h5ad", "stage.h5ad")
    with pytest.raises(vecheck.VecheckError) as exc_info:
        score_isolated(board_directory, against=copy_path)
    assert "names the target" in exc_info.value.private


@pytest.mark.slow
def test_check_isolated_redirects_supervisor_stderr_to_private_log(board_directory, capfd, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import warnings, vecheck.pipeline.sources as module\n"
        "def warn_and_raise(*_, **__):\n"
        "    warnings.warn('SECRET warning')\n"
        "    raise MemoryError('SECRET shape')\n"
        "module.validate_ground_truth = warn_and_raise\n"
    )
    monkeypatch.syspath_prepend("site")
    monkeypatch.setattr("vecheck.submissions.isolation.Popen", subprocess.Popen)  # only a new interpreter runs it
    monkeypatch.setenv("VECHECK_PRIVATE_LOG", "private.log")
    result = score_isolated(board_directory)
    assert result.verdict == "unchecked"
    assert all(text in Path("private.log").read_text() for text in ("SECRET warning", "SECRET shape"))
    assert find_sentinels("".join([*capfd.readouterr(), result.model_dump_json()])) == []


def test_participant_message_omits_target_cell_match(scorer):
    result = scorer.score(make_target()[:600].copy(), why=True)
    assert result.verdict == "suspect"
    assert "population-target-cells" in result.codes
    message = vecheck.participant_message(result)
    assert "target" not in message
    assert "suspect" not in message
    assert set(to_public_report(result).model_dump()) == set(vecheck.Report.model_fields) - {
        "evidence",
        "contract_plugins",
    }


def test_participant_message_omits_reference_comparison_but_includes_released_stage(board_directory, scorer):
    permuted = EMBRYO.sample(300, seed=2)[:, ::-1].copy()
    permuted.var_names = EMBRYO.genes
    result = scorer.score(permuted)
    assert "SECRET" in next(finding.message for finding in result.findings if finding.code == "released-genes-moved")
    assert find_sentinels(vecheck.participant_message(result)) == []
    assert find_sentinels(vecheck.participant_message(FileScore.model_validate_json(result.model_dump_json()))) == []
    report = vecheck.check(permuted, scorer.contract, against=[board_directory / "valid.h5ad"])
    assert "released-genes-moved" in vecheck.participant_message(report)


def test_to_public_report_redacts_private_error_and_keeps_verdict():
    report = to_public_report(make_invalid_result(["released-size"], private_codes=["released-size"]))
    assert report.verdict == "invalid"
    assert find_sentinels(report.model_dump_json()) == []


@pytest.mark.parametrize("code_count", [1, 2, 5, 7, 8, 20])
def test_feedback_lists_every_error_code_within_500_characters(code_count):
    error_codes = [rule.code for rule in list_rules() if rule.severity == "error"]
    codes = sorted(error_codes, key=len, reverse=True)[:code_count]
    result = make_invalid_result(codes * 3, path="x" * 250 + ".h5ad")
    summary = ParticipantFeedback.from_file_score(result).format_summary(500)
    assert len(summary) <= 500
    assert [code for code in codes if code not in summary] == []
    assert [code for code in codes if code not in vecheck.participant_message(result)[:500]] == []
