"""Rings around coincident points, and the placement of cluster numbers."""

from itertools import combinations

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text

from vecheck.render.plots import canvas, cells
from vecheck.render.plots.markers import find_coincident_points
from vecheck.schemas.plot_data import ComparisonPlotData, SamplePlotData


def sample_points(count):
    return np.random.default_rng(0).normal(size=(count, 2))


@pytest.mark.parametrize(
    ("points", "ring_count", "point_count"),
    [
        (sample_points(0), 0, 0),
        (sample_points(1200), 0, 0),
        (sample_points(1200) / 100, 1, 1200),
        (np.vstack([np.full((1100, 2), 3), sample_points(100)]), 1, 1100),
        (np.repeat(sample_points(8), 50, axis=0), 8, 400),
    ],
    ids=["empty", "spread", "collapsed", "partly collapsed", "cell type means"],
)
def test_find_coincident_points_counts_rings_and_points(points, ring_count, point_count):
    rings = find_coincident_points(points, 7)
    assert (len(rings.centers), rings.point_count) == (ring_count, point_count)


def test_embedding_figure_circles_collapsed_prediction_and_separates_cluster_numbers():
    comparison = ComparisonPlotData.model_construct(
        name="stage",
        frame="stage",
        own=SamplePlotData(sampled=400, places=[(0, 0)] * 400, shares=()),
        other=SamplePlotData(sampled=400, places=sample_points(400).tolist(), shares=()),
        centres=(sample_points(20) / 50).tolist(),
    )
    figure_spec = cells.build_embedding_figure(comparison)
    figure = Figure((canvas.FIGURE_WIDTH / 72, figure_spec.height / 72))
    figure_spec.draw(figure)
    FigureCanvasAgg(figure).draw()
    [axes] = figure.axes
    assert "Circled: 400 predicted cells in 1 spot" in figure_spec.caption
    assert axes.lines[-1].get_xydata().tolist() == [[0, 0]]
    boxes = [Text.get_window_extent(text) for text in axes.texts]  # without the line of the annotation
    assert len(boxes) == 20
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    assert not any(box.padded(5).contains(*axes.transData.transform((0, 0))) for box in boxes)
