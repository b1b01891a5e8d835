import json
import math

import pytest

import vecheck
from tests.support import SHARED_DATA_DIRECTORY, requires_shared_data
from vecheck.schemas import AnchorError, read_contract
from vecheck.scoring.skills import convert_skills_to_points

T2_BOARD = "T2:heart:val_extrap"


def get_anchor_values(anchor_name, board):
    return {name: getattr(anchors, anchor_name) for name, anchors in read_contract(board).scoring.anchors.items()}


def format_ceiling_arguments(board, omitted_metric):
    ceilings = get_anchor_values("ceiling", board)
    return " ".join(f"{name}={value}" for name, value in ceilings.items() if name != omitted_metric)


@pytest.mark.parametrize("board", ["T1", T2_BOARD, "T3:gata4"])
def test_skill_total_is_50_at_floor_and_100_at_ceiling(board):
    totals = [vecheck.skill(get_anchor_values(name, board), board).total for name in ("floor", "ceiling")]
    assert totals == pytest.approx([50, 100])


@pytest.mark.parametrize("raw", [-2, 2])
def test_skill_preserves_sign_of_absolute_value_metric(raw):
    name = "scale_log_ratio"
    values = get_anchor_values("floor", T2_BOARD) | {name: raw}
    row = vecheck.skill(values, T2_BOARD, floor={name: -4}, ceiling={name: 1}).metrics[name]
    assert (row.raw, row.floor, row.skill, row.points) == (raw, -4, 0.75, pytest.approx(6.25))


def test_skill_command_weights_nan_and_rejects_missing_metric(run_cli):
    arguments = format_ceiling_arguments("T3:gata4", "severity_slope")
    table = run_cli(f"skill {arguments} severity_slope=NaN -c T3:gata4 --format json").json
    assert (table["total"], table["metrics"]["severity_slope"]["raw"]) == (pytest.approx(75), None)
    result = run_cli(f"skill {arguments} -c T3:gata4")
    assert (result.exit_status, "severity_slope" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "floor", "ceiling", "expected_message"),
    [
        ("mmd_u", math.inf, 0, "finite"),
        ("mmd_u", 1, 1, "equal"),
        ("scale_log_ratio", -1, 1, "absolute"),
        ("de_score", 1, 0, "order"),
    ],
)
def test_skill_rejects_invalid_anchors(name, floor, ceiling, expected_message):
    with pytest.raises(AnchorError, match=f"{name}.*{expected_message}"):
        vecheck.skill(get_anchor_values("floor", T2_BOARD), T2_BOARD, floor={name: floor}, ceiling={name: ceiling})


def test_skill_command_requires_anchors_if_none_are_published(run_cli):
    assert "--floor de_score=VALUE" in run_cli("skill de_score=1 de_direction=1 mmd_u=0 variogram=0 -c T1:test").stderr


def test_skill_command_reports_neighbourhood_penalty_only_if_applied(run_cli):
    arguments = format_ceiling_arguments(T2_BOARD, "neighborhood_mmd")
    assert "penalty" not in run_cli(f"skill {arguments} neighborhood_mmd=0.01 -c {T2_BOARD}").stdout
    penalized_output = run_cli(f"skill {arguments} neighborhood_mmd=nan -c {T2_BOARD}").stdout
    assert "The neighbourhood penalty applies" in penalized_output
    assert "50.00 of 100" in penalized_output


def test_standing_aggregates_boards_into_tasks_and_overall():
    standing = vecheck.standing({"T1:val": 60, T2_BOARD: 45, "T2:heart:val_interp": 75})
    assert (standing.tasks, standing.overall) == ({"T1": 60, "T2": 40, "T3": 0}, 100)
    with pytest.raises(vecheck.VecheckError, match="one phase"):
        vecheck.standing({"T1:val": 60, "T1:test": 60})


@requires_shared_data
def test_skill_reproduces_leaderboard_totals():
    for row in json.loads((SHARED_DATA_DIRECTORY / "challenge/leaderboard_rows.json").read_text()):
        skills = {name: value / 100 for name, value in row["skills"].items()}
        expected = pytest.approx(row["total"], abs=row["tolerance"])
        assert sum(convert_skills_to_points(skills, read_contract(row["board"])).values()) == expected
        assert "raw" not in row or vecheck.skill(row["raw"], row["board"]).total == expected
