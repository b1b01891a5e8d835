"""Coincident and coplanar cells."""

import anndata
import numpy as np
import pandas as pd
import pytest

from tests.support import SHARED_DATA_DIRECTORY, requires_shared_data
from vecheck.fixtures.small import make_small_contract
from vecheck.profiling.profile import FileProfile
from vecheck.rules.coords import check_coordinates_dimensionality

POINTS = np.random.default_rng(0).normal(500, 100, (1200, 3))


def list_messages(points):
    profile = FileProfile(coordinates=np.asarray(points, np.float32))
    return [violation.message for violation in check_coordinates_dimensionality(profile, make_small_contract())]


@pytest.mark.parametrize(
    ("replacement", "expected_text"),
    [
        (np.zeros((1100, 3)), "1,100 of the 1,200 cells lie at or very near one point, (0, 0, 0)"),
        (np.full((60, 3), -9999), "60 of the 1,200 cells lie at or very near one point, (-9999, -9999, -9999)"),
        (POINTS[:1100] * 1e-6, "1,100 of the 1,200"),
        (POINTS[:20].repeat(60, axis=0), "only 20 points"),
        (POINTS[:1000] * [1, 1, 0], "1,000 of the 1,200 cells lie in one plane, at z = 0"),
    ],
)
def test_coords_degenerate_reports_partial_collapse(replacement, expected_text):
    [message] = list_messages(np.vstack([replacement, POINTS[len(replacement) :]]))
    assert expected_text in message


@pytest.mark.parametrize(
    "points",
    [
        np.vstack([np.zeros((59, 3)), POINTS[59:]]),
        POINTS[:150].repeat(8, axis=0),
        np.column_stack([POINTS[:, :2], np.arange(1200) % 3 == 0]),
        np.vstack([[1e30, 0, 0], POINTS]),
    ],
    ids=["below threshold", "resampled", "two sections", "outlier"],
)
def test_coords_degenerate_accepts_distinct_positions(points):
    assert list_messages(points) == []


@requires_shared_data
def test_coords_degenerate_accepts_measured_tissue():
    flies = pd.read_csv(SHARED_DATA_DIRECTORY / "real/fly_positions.csv").groupby("embryo")
    heart = anndata.read_h5ad(SHARED_DATA_DIRECTORY / "real/heart_spots.h5ad").obsm["spatial_3D"]
    assert not any(map(list_messages, [heart, *(fly[["x", "y", "z"]] for _, fly in flies)]))
