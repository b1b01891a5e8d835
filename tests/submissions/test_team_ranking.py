"""`rank_teams` and `vecheck rank`, on intake directories that are written receipt by receipt."""

import csv
import hashlib
import io
import json
import shutil
import zipfile
from datetime import UTC, date, datetime
from pathlib import Path

import pytest

import vecheck
from vecheck import VecheckError
from vecheck.schemas import Receipt, TeamRanking
from vecheck.submissions.duplicates import SimilarityCache, SimilarityMatch, UploadKey
from vecheck.submissions.eligibility import LATE_REASON, LEAK_REASON, STALE_REASON, UNSCORED_REASON
from vecheck.submissions.settings import ExplicitOptions, StageFile, resolve_intake_settings, save_intake_settings
from vecheck.submissions.store import ReceiptStore

pytest.importorskip("fcntl")


class IntakeDirectory:
    """An intake directory with real settings, whose scores the test chooses."""

    def __init__(self, name="results", contract="T3:gata4", target="target", seeds=3, subsample="auto"):
        self.store = ReceiptStore(Path(name), keep_plot_data=False)
        for stage in (target, "reference"):
            Path(stage).write_text(stage)
        stages = StageFile(Path(target)), StageFile(Path("reference"))
        options = ExplicitOptions(contract, None, *stages, [], seeds, subsample)
        with self.store.acquire_lock():
            resolved = resolve_intake_settings(options, [], self.store)
            save_intake_settings(resolved, self.store)
        self.settings = resolved.settings

    def add_upload(self, path, total, day=1, *, checked_day=None, target_cells=0.0, version="0.2.0", **report_fields):
        digest = hashlib.sha256(f"{path} {total}".encode()).hexdigest()
        report = {"path": path, "contract": self.settings.contract, "verdict": "valid", "total": total}
        if total is not None:
            report["seed_totals"] = [total] * self.settings.seeds
            report["noise"] = {"draws": 8, "total": 0.5, "metrics": {}}
        receipt = Receipt(
            sha256=digest,
            content_fingerprint=report_fields.pop("fingerprint", digest),
            received_at=f"2027-03-{day:02}T12:00:00.000000+00:00",
            checked_at=f"2027-03-{checked_day or day:02}T12:00:01.000000+00:00",
            target_cells=target_cells,
            tool_version=version,
            contract_sha256=self.settings.contract_sha256,
            scoring_sha256=self.settings.compute_scoring_sha256(version),
            report=report | report_fields,
            evidence=None,
        )
        with self.store.acquire_lock():
            self.store.write_receipt(self.store.get_relative_receipt_path(path), receipt, None, show_score=False)
        return digest


@pytest.fixture
def season():
    directory = IntakeDirectory()
    directory.add_upload("alpha/1.h5ad", 80, 1)
    directory.add_upload("alpha/2.h5ad", 60, 3)
    directory.add_upload("beta/1.h5ad", 70, 2)
    directory.add_upload("gamma/1.h5ad", 69.9, 2)
    directory.add_upload("gamma/leak.h5ad", 100, 4, target_cells=0.4375)
    directory.add_upload("delta/broken.h5ad", None, 2, verdict="invalid")
    return directory


def get_totals(directories="results", **options):
    return [(team.team, team.total) for team in vecheck.rank_teams(directories, **options).teams]


def get_exclusions(**options):
    return {entry.path: entry.reason for entry in vecheck.rank_teams("results", **options).excluded}


def write_table(text):
    Path("table.csv").write_bytes(text.encode())
    return "table.csv"


def test_rank_teams_selects_best_upload_and_excludes_leak(season):
    result = vecheck.rank_teams("results")
    rows = [(team.team, team.rank, team.rank_low, team.rank_high, team.total) for team in result.teams]
    assert rows == [("alpha", 1, 1, 1, 80), ("beta", 2, 2, 3, 70), ("gamma", 3, 2, 3, 69.9)]
    assert [team.first_probability for team in result.teams] == pytest.approx([1, 0, 0], abs=0.01)
    assert get_exclusions() == {"gamma/leak.h5ad": LEAK_REASON}
    assert result.notes == ()
    assert result.private_notes == ("Warning: these teams have no eligible upload, and are not ranked: 'delta'.",)


def test_rank_teams_selects_last_eligible_upload(season):
    assert get_totals(select="last") == [("beta", 70), ("gamma", 69.9), ("alpha", 60)]


@pytest.mark.parametrize(
    ("deadline", "expected_total"),
    [
        ("2027-03-02", 80),
        ("2027-03-03", 60),
        (date(2027, 3, 3), 60),
        ("2027-03-03 11:59", 80),
        ("2027-03-03T12:00:00Z", 60),
        ("2027-03-03T12:30+01:00", 80),
        (datetime(2027, 3, 3, 12, tzinfo=UTC), 60),
    ],
)
def test_rank_teams_applies_deadline(season, deadline, expected_total):
    assert dict(get_totals(select="last", deadline=deadline))["alpha"] == expected_total
    assert (get_exclusions(deadline=deadline).get("alpha/2.h5ad") == LATE_REASON) == (expected_total == 80)


def test_rank_teams_counts_replaced_and_restored_uploads():
    directory = IntakeDirectory()
    directory.add_upload("alpha/a.h5ad", 80, 1)
    directory.add_upload("alpha/a.h5ad", 60, 2)
    assert get_totals() == [("alpha", 80)]
    assert get_totals(select="last") == [("alpha", 60)]
    directory.add_upload("alpha/a.h5ad", 80, 1, checked_day=4)
    assert get_totals(select="last") == [("alpha", 80)]
    assert get_totals(select="last", deadline="2027-03-03") == [("alpha", 60)]


def test_rank_teams_uses_latest_verdict_of_rechecked_upload(season):
    season.add_upload("beta/1.h5ad", 70, 2, checked_day=5, target_cells=0.9)
    season.add_upload("alpha/1.h5ad", 80, 1, checked_day=5, verdict="unchecked")
    season.add_upload("omega/1.h5ad", None, verdict="unchecked")
    assert get_totals() == [("alpha", 80), ("gamma", 69.9)]
    assert get_exclusions()["omega/1.h5ad"] == UNSCORED_REASON


def test_rank_teams_counts_score_of_other_seeds_and_version_with_warning(season):
    IntakeDirectory(seeds=5).add_upload("omega/1.h5ad", 75, version="0.3.0")
    assert get_totals()[:2] == [("alpha", 80), ("omega", 75)]
    assert "differ in their number of seeds" in vecheck.rank_teams("results").notes[0]


def test_rank_teams_excludes_score_of_earlier_target(season):
    IntakeDirectory(target="corrected").add_upload("omega/1.h5ad", 55)
    assert get_totals() == [("omega", 55)]
    assert get_exclusions()["alpha/1.h5ad"] == STALE_REASON


def test_rank_teams_merges_shards_in_any_order(season):
    shard = IntakeDirectory("shard")
    shard.add_upload("beta/2.h5ad", 80.2)
    result = vecheck.rank_teams(["results", "shard", "./results"])
    assert [(team.team, team.total) for team in result.teams] == [("beta", 80.2), ("alpha", 80), ("gamma", 69.9)]
    assert result == vecheck.rank_teams(["shard", "results"])


def test_rank_teams_rejects_shards_with_different_subsamples(season):
    IntakeDirectory("shard", subsample=0.5).add_upload("beta/2.h5ad", 90)
    with pytest.raises(VecheckError, match="results and shard are not comparable"):
        vecheck.rank_teams(["results", "shard"])


def test_rank_teams_separates_boards_of_different_targets(season):
    IntakeDirectory("other", target="other_target").add_upload("beta/1.h5ad", 90)
    assert get_totals(["results", "other"])[:2] == [("beta", 80), ("alpha", 40)]


def test_rank_teams_combines_boards_as_standing_does():
    totals = {
        "alpha": {"T3:gata4": 60, "T2:heart:val_interp": 75, "T2:heart:val_extrap": 45},
        "beta": {"T3:gata4": 90, "T2:heart:val_interp": 80},
    }
    boards = list(totals["alpha"])
    for index, board in enumerate(boards):
        directory = IntakeDirectory(f"board{index}", board)
        for team in totals:
            if board in totals[team]:
                directory.add_upload(f"{team}/a.h5ad", totals[team][board])
    expected = [(team, vecheck.standing(totals[team], boards).overall) for team in ("beta", "alpha")]
    assert get_totals(Path().glob("board*")) == expected == [("beta", 130), ("alpha", 120)]


def test_rank_teams_ties_identical_uploads_and_warns():
    directory = IntakeDirectory()
    directory.add_upload("alpha/a.h5ad", 70, 1, fingerprint="same")
    directory.add_upload("beta/a.h5ad", 70, 2, fingerprint="same")
    result = vecheck.rank_teams("results")
    assert [(team.rank, team.first_probability) for team in result.teams] == [(1, 0.5), (1, 0.5)]
    assert result.private_notes == (
        "Warning: 'beta/a.h5ad' repeats 'alpha/a.h5ad', of the team 'alpha'. "
        "It counts on T3:gata4 unless a decision excludes it.",
    )


def test_rank_teams_warns_about_near_copy_between_teams(season):
    digests = {path: season.add_upload(path, 71, 5) for path in ("beta/copy.h5ad", "alpha/own.h5ad")}
    matches = tuple((UploadKey(*item), SimilarityMatch("alpha/1.h5ad", 0.9)) for item in digests.items())
    season.store.similarity_cache_path.write_text(SimilarityCache(found=matches).model_dump_json())
    [note] = [note for note in vecheck.rank_teams("results").private_notes if "shares cells" in note]
    assert "'beta/copy.h5ad' shares cells with 'alpha/1.h5ad', of the team 'alpha'" in note
    decisions = write_table("path,decision,reason\nbeta/copy.h5ad,exclude,A copy.\n")
    assert "shares cells" not in str(vecheck.rank_teams("results", decisions=decisions).private_notes)


def test_rank_command_lists_exclusions_with_csv_output(season, run_cli):
    assert f"excluded gamma/leak.h5ad: {LEAK_REASON}" in run_cli("rank results -o ranking.csv").stderr


def test_rank_command_writes_header_without_teams(season, run_cli):
    header, *_ = run_cli("rank results --format csv").stdout.splitlines()
    assert run_cli("rank results --format csv --deadline 2020-01-01").stdout == header + "\n"
    assert list(vecheck.rank_teams("results", deadline="2020-01-01").to_dataframe()) == header.split(",")


@pytest.mark.parametrize(("group_totals", "expected_rank_high"), [([40, 90, 50, 85, 60], 2), ([63, 64, 65, 66, 67], 1)])
def test_rank_teams_resamples_groups(group_totals, expected_rank_high):
    directory = IntakeDirectory()
    for team, totals in (("alpha", group_totals), ("beta", [58, 59, 60, 61, 62])):
        groups = [{"group": f"secret{index}", "total": total} for index, total in enumerate(totals)]
        directory.add_upload(f"{team}/a.h5ad", sum(totals) / 5, groups=groups)
    result = vecheck.rank_teams("results")
    assert (result.boards[0].resampled, result.teams[0].rank_high) == (("groups",), expected_rank_high)
    assert "secret" not in result.model_dump_json()


def test_rank_teams_warns_about_single_seed():
    IntakeDirectory(seeds=1).add_upload("alpha/a.h5ad", 70)
    result = vecheck.rank_teams("results")
    assert result.teams[0].rank_high == 1
    assert "omit the sampling of the target" in result.notes[0]


def test_rank_teams_reads_version_0_1_directory_without_intervals():
    with zipfile.ZipFile(Path(__file__).with_name("folders_0_1.zip")) as archive:
        archive.extractall()
    before = {path: path.read_bytes() for path in Path("gate").rglob("*.*") if path.is_file()}
    result = vecheck.rank_teams("gate", select="last")
    assert {team.team for team in result.teams} == {"a", "b", "z"}
    assert {(team.rank_low, team.rank_high, team.first_probability) for team in result.teams} == {(None, None, None)}
    assert "no team has an interval" in result.notes[0]
    assert "comparison with the target's cells is missing" in result.notes[1]
    assert any("a sender could set" in note for note in result.private_notes)
    assert before == {path: path.read_bytes() for path in Path("gate").rglob("*.*") if path.is_file()}
    with pytest.raises(VecheckError, match="board contains no scores"):
        vecheck.rank_teams("board")


@pytest.mark.parametrize(
    "text",
    [
        "path,team\nalpha,Köln\nbeta/1.h5ad,Köln\n",
        "\ufeffTeams of 2027;;\r\n;;\r\nTeam Name;Mail;File\r\nKöln;a@b;./alpha/\r\n\r\nKo\u0308ln ;;beta\\1.h5ad\r\n",
        '"path"\t"team"\n"alpha"\t"Köln"\n"beta"\t"Köln"',
    ],
)
def test_rank_teams_reads_teams_table(season, text):
    assert get_totals(teams=write_table(text)) == [("Köln", 80), ("gamma", 69.9)]


def test_rank_teams_prefers_longest_team_path_and_warns_about_unmatched(season):
    result = vecheck.rank_teams("results", teams={"alpha": "A", "alpha/2.h5ad": "B", "typo": "C"})
    assert [team.team for team in result.teams] == ["A", "beta", "gamma", "B"]
    assert "match no upload: 'typo'" in result.private_notes[0]


def test_rank_teams_applies_and_records_decisions(season):
    decisions = write_table(
        "path,decision,reason\nalpha,exclude,Two accounts\nalpha/2.h5ad,admit,Own work\n"
        'gamma/leak.h5ad,Admit,"Reviewed, and sound"\n'
    )
    result = vecheck.rank_teams("results", decisions=decisions)
    assert [(team.team, team.total) for team in result.teams] == [("gamma", 100), ("beta", 70), ("alpha", 60)]
    assert [(entry.path, entry.reason) for entry in result.excluded] == [("alpha/1.h5ad", "Two accounts")]
    assert (result.admitted[1].reason, result.admitted[1].overrides) == ("Reviewed, and sound", LEAK_REASON)


def test_rank_teams_admits_late_directory_without_its_leak(season):
    decisions = write_table("path,decision,reason\ngamma,admit,Server outage\n")
    assert get_totals(decisions=decisions, deadline="2027-03-01") == [("alpha", 80), ("gamma", 69.9)]


def test_rank_teams_restricts_decision_to_sha256(season):
    digest = season.add_upload("beta/1.h5ad", 95, 5)
    decisions = write_table(f"path,decision,reason,sha256\nbeta/1.h5ad,exclude,Copied,{digest[:12]}\n")
    assert dict(get_totals(decisions=decisions))["beta"] == 70


@pytest.mark.parametrize(
    ("parameter", "text", "message"),
    [
        ("teams", "alpha,A\n", "Add the row path,team"),
        ("teams", "path,team\nalpha,\n", "row 2 has no team"),
        ("teams", "path,team\nalpha,Smith, Jones\n", "row 2 has more fields"),
        ("teams", "path,team\nalpha,A\nalpha/,B\n", "row 3: 'alpha/' is assigned to both"),
        ("teams", 'path,team\nalpha,"A\nbeta,B\n', "never closed"),
        ("decisions", "path,decision,reason\nalpha,exclude\n", "row 2 has no reason"),
        ("decisions", "path,decision,reason\nalpha,maybe,x\n", "admit or exclude, got 'maybe'"),
        ("decisions", "path,decision,reason\nalph,exclude,x\n", "'alph' matches no upload"),
        ("decisions", "path,decision,reason,board\nalpha,exclude,x,T1\n", "check the board"),
        ("decisions", "path,decision,reason\ndelta,admit,x\n", "no scored upload"),
        ("decisions", "path,decision,reason\nbeta,admit,x\nbeta,exclude,y\n", "both admitted and excluded"),
    ],
)
def test_rank_teams_rejects_malformed_table(season, parameter, text, message):
    with pytest.raises(VecheckError, match=message):
        vecheck.rank_teams("results", **{parameter: write_table(text)})


@pytest.mark.parametrize(
    ("directories", "options", "message"),
    [
        ([], {}, "`intake_directories` is empty"),
        (".", {}, "not an intake directory"),
        (".", {"select": "first"}, "`select` must be one of"),
        (".", {"deadline": "01/02/2027"}, "`deadline` must be in ISO 8601"),
        (".", {"teams": "missing.csv"}, "Cannot read missing.csv"),
    ],
)
def test_rank_teams_rejects_invalid_argument(directories, options, message):
    with pytest.raises(VecheckError, match=message):
        vecheck.rank_teams(directories, **options)


def test_rank_command_writes_json_and_escaped_csv(season, run_cli):
    teams = write_table("path,team\nalpha,=1+1\n")
    result = TeamRanking.model_validate(json.loads(run_cli("rank results --format json --teams", teams).stdout))
    assert result == vecheck.rank_teams("results", teams=teams)
    row = next(csv.DictReader(io.StringIO(run_cli("rank results --format csv --teams", teams).stdout)))
    assert (row["team"], row["rank_high"], row["path:T3:gata4"]) == ("'=1+1", "1", "alpha/1.h5ad")


@pytest.mark.slow
@pytest.mark.parametrize("deadline", ["2027-01-01", "2027-12-31"])
@pytest.mark.parametrize("name", ["ranking.txt", "ranking.json", "ranking.csv", "ranking.html"])
def test_rank_command_replaces_its_own_output(season, run_cli, name, deadline):
    assert run_cli(f"rank results --deadline {deadline} -o {name}").exit_status == 0
    assert run_cli(f"rank results -o {name}").exit_status == 0
    assert "alpha" in Path(name).read_text(encoding="utf-8")


def test_rank_command_never_replaces_input_table(season, run_cli):
    result = run_cli("rank results --force -o table.csv --teams", write_table("path,team\nalpha,A\n"))
    assert (result.exit_status, "inputs are never changed" in result.stderr) == (2, True)


def test_rank_page_has_plot_and_no_private_data(season, run_cli, tmp_path):
    metric = {"raw": 0.123456, "floor": 0.654321, "ceiling": 0.987654, "skill": 1, "points": 1, "weight": 1}
    season.add_upload("<b>x/a.h5ad", 50, metrics={"mmd_u": metric | {"better": "lower"}})
    result = run_cli("rank --format html", tmp_path / "results")
    assert "<svg" in result.stdout
    assert "&lt;b&gt;x" in result.stdout
    assert "gamma/leak.h5ad" in result.stdout
    for private_text in ("<b>x", "0.1234", "0.6543", "0.9876", "0.4375", "44%", str(tmp_path), "delta"):
        assert private_text not in result.stdout
    assert "'delta'" in result.stderr


@pytest.mark.slow
def test_rank_teams_counts_upload_that_left_real_inbox(heart_embryo):
    for team in ("good", "idle", "leak"):
        Path("inbox", team).mkdir(parents=True)
        shutil.copy("target.h5ad" if team == "leak" else f"{team}.h5ad", f"inbox/{team}/a.h5ad")
    vecheck.intake("inbox", "results", "contract.toml", target="target.h5ad", reference="reference.h5ad", seeds=2)
    shutil.rmtree("inbox/good")
    vecheck.intake("inbox", "results")
    result = vecheck.rank_teams("results")
    assert [team.team for team in result.teams] == ["good", "idle"]
    assert result.boards[0].resampled == ("seeds", "cells")
    assert get_exclusions() == {"leak/a.h5ad": LEAK_REASON}
