import math
from pathlib import Path

import numpy as np
import pytest

import vecheck
from vecheck import VecheckError


@pytest.fixture
def boards():
    for name, base in (("a", "T1"), ("b", "T3:gata4"), ("c", "T3:gata4")):
        Path(f"{name}.toml").write_text(f'extends = "{base}"\nname = "{name.upper()}"')
    return ["a.toml", Path("b.toml"), vecheck.load_contract("c.toml")]


def test_standing_accepts_custom_boards(boards):
    assert vecheck.standing({"a.toml": 60, "b.toml": 70}).tasks == {"T1": 60, "T3": 70}
    result = vecheck.standing({"A": np.float32(60), "b.toml": 70}, boards)
    assert (result.tasks, result.overall) == ({"T1": 60, "T3": 35}, 95)
    assert vecheck.standing({"A": 0, "B": 100, "C": 100}, boards).overall == 100


@pytest.mark.parametrize("total", [-0.01, 100.01, math.nan, math.inf, None, "60"])
def test_standing_rejects_total_outside_0_to_100(total):
    with pytest.raises(VecheckError, match=r"`totals` must .* number"):
        vecheck.standing({"T1:val": total})


def test_standing_rejects_unlisted_and_duplicate_boards(boards):
    with pytest.raises(VecheckError, match="not among"):
        vecheck.standing({"T1:val": 60}, boards)
    for totals, all_boards in (({"A": 60, "a.toml": 70}, boards), ({"A": 60}, [*boards, "b.toml"])):
        with pytest.raises(VecheckError, match="occurs more than once"):
            vecheck.standing(totals, all_boards)


def test_standing_converts_to_dataframe():
    assert vecheck.standing({"T1:val": 60}).to_dataframe().set_index("task")["score"]["T1"] == 60
