"""The controls, the ladder, the noise model and the decision rules of an audit."""

import numpy as np
import pytest

from vecheck.fixtures import Embryo
from vecheck.schemas import FileScore
from vecheck.schemas.audit import SamplingOption
from vecheck.schemas.scores import SamplingNoise
from vecheck.schemas.scoring import RankedMetric
from vecheck.scoring import dataset
from vecheck.scoring.audit_findings import RawAnchors, find_ladder_defect, select_recommended_option, summarize_control
from vecheck.scoring.controls import CONTROLS
from vecheck.scoring.dataset import CellDataset, is_sparse, to_dense
from vecheck.scoring.ladder import LADDER_FRACTIONS, iter_ladder_steps
from vecheck.scoring.metrics.shape import center_points
from vecheck.scoring.point_matching import build_lattice, match_tissues
from vecheck.scoring.resolution import estimate_noise_components

EMBRYO = Embryo(40, density=0.15)
METRIC = RankedMetric(weight=1.0, better="lower")
CONTROLS_BY_NAME = {control.name: control for control in CONTROLS}


@pytest.fixture(params=["dense", "sparse"])
def make_cells(request, monkeypatch):
    if request.param == "sparse":
        monkeypatch.setattr(dataset, "MAX_ALWAYS_DENSE_SIZE", 0)

    def make_cells(cell_count, stage=9.5):
        adata = EMBRYO.sample(cell_count, stage)
        cells = CellDataset(adata.X, adata.obsm["spatial_3D"], np.full(cell_count, stage))
        assert is_sparse(cells.x) == (request.param == "sparse")
        return cells

    return make_cells


def make_score(seed_totals, noise=None):
    return FileScore.model_construct(seed_totals=tuple(seed_totals), noise=noise)


@pytest.mark.parametrize("control", CONTROLS[1:], ids=lambda control: control.name)
def test_control_changes_copy_of_reference(make_cells, control):
    reference = make_cells(100)
    original_x = to_dense(reference.x).copy()
    first_x, second_x = (to_dense(control.build(reference, seed).x) for seed in (0, 1))
    assert np.array_equal(to_dense(reference.x), original_x)
    assert (first_x.shape, first_x.min() >= 0) == (original_x.shape, True)
    assert np.array_equal(first_x, original_x) == control.changes_only_coordinates
    assert np.array_equal(first_x, second_x) != control.is_random


def test_shuffled_values_keeps_distribution_of_each_gene(make_cells):
    reference = make_cells(100)
    shuffled = CONTROLS_BY_NAME["shuffled-values"].build(reference, 0)
    assert np.array_equal(np.sort(to_dense(shuffled.x), axis=0), np.sort(to_dense(reference.x), axis=0))


def test_iter_ladder_steps_mixes_cells_and_interpolates_radius(make_cells):
    reference, replicate = make_cells(80), make_cells(80, 10.5)
    steps = list(iter_ladder_steps(reference, replicate, np.random.default_rng(0), interpolate_shape=True))
    assert tuple(np.mean(step.mixture.labels == 10.5) for step in steps) == LADDER_FRACTIONS
    end_radii = [center_points(cells.coordinates)[1] for cells in (reference, replicate)]
    radii = [center_points(step.interpolated.coordinates)[1] for step in steps]
    assert radii == pytest.approx(np.linspace(*end_radii, 5), rel=1e-4)


@pytest.mark.parametrize("cell_count", [2, 3, 500])
def test_build_lattice_gives_distinct_nodes_and_keeps_radius(cell_count):
    points = np.random.default_rng(0).normal(0, [5, 2, 0], (cell_count, 3)).astype(np.float32)
    lattice = build_lattice(points)
    assert len(np.unique(lattice, axis=0)) == cell_count
    assert len(np.unique(lattice[:, 0])) <= 50
    assert center_points(lattice)[1] == pytest.approx(center_points(points)[1], rel=1e-4)


def test_match_tissues_recovers_rotated_and_permuted_tissue():
    rng = np.random.default_rng(0)
    points = (rng.exponential([5, 2, 1], (200, 3))).astype(np.float32)
    interpolation = match_tissues(points, rng.permutation(points[:, [1, 2, 0]]) + 7)
    assert interpolation.destination == pytest.approx(interpolation.source, abs=1e-4)


@pytest.mark.parametrize(
    ("skills", "expected_text"),
    [
        ([0.5, 0.6, 0.7, 0.9, 1], None),
        ([0.5, 1, 1, 1, 1], None),
        ([0.5, 0.45, 0.7, 0.9, 1], None),
        ([0.5, 0.2, 0.7, 0.9, 1], "falls from 0.50 at 0% of the way to 0.20 at 25%"),
        ([0.5] * 5, "puts 50% of the pairs"),
    ],
)
def test_find_ladder_defect_accepts_plateau_and_rejects_drop(skills, expected_text):
    finding = find_ladder_defect("custom", METRIC, [RawAnchors(0, 1, 0.1, 0)], np.tile(skills, (8, 1)))
    assert finding is None if expected_text is None else expected_text in finding.message


def test_find_ladder_defect_rejects_ends_that_swap_between_seeds():
    samples = [RawAnchors(seed, 1, ceiling, 0) for seed, ceiling in enumerate([0.1, 0.1, 1.2, 1.2, None])]
    skills = np.tile(np.linspace(0.5, 1, 5), (8, 1))
    assert "under only 2 of 5 seeds" in find_ladder_defect("custom", METRIC, samples, skills).message
    assert find_ladder_defect("custom", METRIC, samples[:3], skills) is None


@pytest.mark.parametrize(
    ("gains", "resolution", "expected"),
    [
        ([2] * 5, 1.5, True),
        ([2] * 5, 2.5, False),
        ([0.9] * 5, 0.1, False),
        ([4] * 5, 8, True),
        ([20, 0, 0, 0, 0], 1.5, False),
    ],
)
def test_summarize_control_requires_gain_beyond_noise(gains, resolution, expected):
    control = summarize_control(CONTROLS[1], make_score(np.add(gains, 50.0)), make_score([50.0] * 5), resolution)
    assert control.beats_unchanged == expected


def test_estimate_noise_components_ignores_shift_common_to_all_predictions():
    rng = np.random.default_rng(0)
    totals = rng.normal(0, 2, (4, 500)) + rng.normal(0, 10, 500) + [[0], [5], [10], [15]]
    noise = SamplingNoise(draws=8, total=1, metrics={})
    components = estimate_noise_components([make_score(row, noise) for row in totals])
    assert components == pytest.approx((1, 4), rel=0.1)
    assert components.compute_resolution(4) == pytest.approx(1.96 * 2, rel=0.05)


@pytest.mark.parametrize(("resolutions", "expected_seeds"), [((4, 2.1, 2), 5), ((4, 3, 2), 20), ((4, 3.5, 3.4), None)])
def test_select_recommended_option_prefers_few_seeds(resolutions, expected_seeds):
    options = [
        SamplingOption(seeds=seeds, subsample="auto", resolution=resolution)
        for seeds, resolution in zip((1, 5, 20), resolutions, strict=True)
    ]
    assert getattr(select_recommended_option(options, 4), "seeds", None) == expected_seeds
