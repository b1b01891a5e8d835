"""The data behind the figures of a report. Its size is independent of the numbers of cells and genes."""

from vecheck.schemas.base import StoredModel

Point3D = tuple[float, float, float]
SCATTER_GRID_SIZE = 128  # bins per axis of a `BinnedScatter`; a bin is about two pixels wide


class Histogram(StoredModel):
    """Counts in equal-width bins from `start` to `stop`."""

    start: float
    stop: float
    counts: tuple[int, ...]


class BinnedScatter(StoredModel):
    """A sparse 2-D histogram over [0, `top`] on both axes. Unlike a sample, it retains every outlier.

    `squares` has the flat indices of the occupied bins (SCATTER_GRID_SIZE × row + column), and `counts` their counts.
    """

    top: float
    squares: tuple[int, ...]
    counts: tuple[int, ...]


class GeneOrderPlotData(StoredModel):
    """Every gene's column index in the file against its index in the panel.

    A missing gene has the column index 0, and an extra gene has the panel index 0.
    """

    in_place: BinnedScatter
    misplaced: BinnedScatter
    missing: BinnedScatter
    extra: BinnedScatter


class SamplePlotData(StoredModel):
    """A sample of one population, projected onto the principal components and the clusters of a released stage.

    `places` are the projections and `shares` the fractions of cells per cluster. `first_component` has one value per
    entry of `points`.
    """

    sampled: int
    places: tuple[tuple[float, float], ...]
    shares: tuple[float, ...]
    points: tuple[Point3D, ...] = ()
    first_component: tuple[float, ...] = ()


class ComparisonPlotData(StoredModel):
    """A comparison of a prediction (`own`) with the released stage or target called `name` (`other`).

    `frame` names the stage that defines the components and clusters, and `centres` are the projected centroids.
    `furthest` names the genes whose means differ most. `labels` has every label's fraction in both populations.
    """

    name: str
    frame: str
    own: SamplePlotData
    other: SamplePlotData
    centres: tuple[tuple[float, float], ...]
    gene_means: BinnedScatter
    zeros: BinnedScatter
    furthest: tuple[str, ...]
    negative_means: int = 0  # plotted at 0
    labels: tuple[tuple[str, float, float], ...] = ()


class PlotData(StoredModel):
    """The plot data of one file. `counted` is false in a receipt of version 0.1.0, which has only the first 5 keys."""

    target_sum: float
    log10_totals: Histogram | None = None
    values: Histogram | None = None  # positive values, extrapolated from a sample to the full matrix
    composition: tuple[tuple[str, int], ...] = ()
    points: tuple[Point3D, ...] = ()  # a sample of the finite positions, without outliers

    counted: bool = False
    cells: int = 0
    holds_counts: bool = False
    max_total: int | None = None
    zero_totals: int = 0
    flawed_cells: int = 0  # cells with a negative or non-finite value
    zeros: int = 0
    negative: int = 0
    nonfinite: int = 0
    lowest: float = 0.0

    label_column: str = ""
    unlabelled: int = 0
    doubted_labels: tuple[str, ...] = ()

    coordinates_key: str = ""
    unplaced: int = 0  # cells whose position is not finite
    strays: int = 0  # spatial outliers
    stray_points: tuple[Point3D, ...] = ()  # the most distant outliers

    gene_order: GeneOrderPlotData | None = None
    stages: tuple[ComparisonPlotData, ...] = ()
