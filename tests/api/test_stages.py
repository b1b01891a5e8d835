import numpy as np
import pytest

import vecheck
from tests.support import write_contract


@pytest.mark.parametrize("stage", ["E8.5", "E10.5"])
def test_stage_command_prints_derived_data_note(run_cli, stage):
    result = run_cli(f"stage {stage} -c T1:val")
    assert (result.exit_status, "Labels, clusters and embeddings" in result.stdout) == (stage == "E10.5", True)


@pytest.mark.parametrize("day", [10, 10.0, np.float32(10), "e10", np.array([10])])
def test_stage_accepts_day_of_any_type(day):
    assert [(verdict.stage, verdict.excluded) for verdict in vecheck.stage(day).stages] == [("E10.0", True)]


def test_stage_converts_to_dataframe():
    assert list(vecheck.stage([9.5, 10.5], "T1:val").to_dataframe()["excluded"]) == [False, True]


def test_stage_applies_only_custom_rules_to_custom_panel():
    contract = write_contract(["a", "b"], "T3:gata4", "[scoring]\nexcluded_stages = [{ start = 330, end = 450 }]")
    result = vecheck.stage([300, "400"], contract)
    assert ([verdict.excluded for verdict in result.stages], result.notes) == ([False, True], ())


def test_stage_notes_intervals_inherited_by_custom_panel():
    assert "excluded_stages = []" in vecheck.stage(10, write_contract(["a", "b"])).notes[0]
    assert vecheck.stage(10, write_contract(["a", "b"], extra_toml="[scoring]\nexcluded_stages = []")).intervals == ()
