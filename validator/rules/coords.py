"""Rules on the spatial coordinates, for contracts that require them."""

from collections.abc import Iterator

import numpy as np

from vecheck.arrays import Float32Array, Float64Array, compute_median
from vecheck.profiling import thresholds
from vecheck.profiling.obs_stats import (
    compute_principal_extents,
    count_coincident_points,
    find_finite_points,
    trim_outlier_points,
)
from vecheck.profiling.profile import FileProfile
from vecheck.rules.messages import format_cells
from vecheck.rules.registry import WRONG_BOARD_CODES, Violation, register_rule, require_value, take_examples
from vecheck.rules.strip_policy import find_coordinate_candidates
from vecheck.schemas import Contract
from vecheck.schemas.text import format_count, quote_value

COORDINATE_CODES = ("coords-absent", "coords-shape", "coords-nonfinite", "coords-degenerate")
_UNREADABLE_CODES = (*WRONG_BOARD_CODES, "coords-absent", "coords-shape")
# In measured tissue, at most 2 cells have one position, and one section has at most 14% of the cells.
_MIN_COINCIDENT_CELL_COUNT = 10  # at one position, which must also have 1% of the cells
_MAX_COINCIDENT_FRACTION = 0.05  # of the cells, at all such positions together
_MAX_COPLANAR_FRACTION = 0.8


def _requires_coordinates(contract: Contract) -> bool:
    return contract.coordinates.required


def _build_assignment_script(contract: Contract) -> str:
    return f"adata.obsm[{contract.coordinates.key!r}] = np.asarray(xyz, np.float32)  # xyz: your positions, cells × 3"


def find_misnamed_coordinates_key(profile: FileProfile) -> str | None:
    """Return the obsm key of the 3-D coordinates, or None unless there is exactly one candidate."""
    keys = [key for key in find_coordinate_candidates(profile) if profile.storage.obsm_column_counts[key] >= 3]
    return keys[0] if len(keys) == 1 else None


@register_rule(
    "coords-absent",
    remedy="Store each cell's position under exactly that key:",
    fix="coordinates",
    is_applicable=_requires_coordinates,
    suppressed_by=WRONG_BOARD_CODES,
    scorer_refuses=True,
)
def check_coordinates_present(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """The file has no coordinates under the contract's key, which is `obsm['spatial_3D']` unless it names another.

    The scorer looks only under that key.
    """
    expected_key = contract.coordinates.key
    for error in profile.storage.read_errors:
        if error.kind != "no-coordinates":
            continue
        message = f"obsm[{expected_key!r}] {error.cause}."
        if actual_key := find_misnamed_coordinates_key(profile):
            remedy = (
                f"obsm[{quote_value(actual_key)}] is the only array that could hold the positions. "
                "If it does, rename it:"
            )
            script = f"adata.obsm[{expected_key!r}] = adata.obsm.pop({actual_key!r})"
            yield Violation(error.path, message, remedy, script)
        else:
            yield Violation(error.path, message, script=_build_assignment_script(contract), can_fix=False)


@register_rule(
    "coords-shape",
    remedy="Store x, y and z as a dense array of numbers:",
    is_applicable=_requires_coordinates,
    suppressed_by=WRONG_BOARD_CODES,
    scorer_refuses=True,
)
def check_coordinates_shape(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """The coordinates are not a dense table of numbers with three or more columns.

    The scorer converts the whole table to float32, and takes its first three columns.
    """
    for error in profile.storage.read_errors:
        if error.kind == "not-coordinates":
            yield Violation(error.path, f"{error.path} {error.cause}.", script=_build_assignment_script(contract))


@register_rule(
    "coords-nonfinite",
    remedy="Give those cells a position, or drop them.",
    is_applicable=_requires_coordinates,
    suppressed_by=_UNREADABLE_CODES,
    scorer_refuses=True,
)
def check_coordinates_finite(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """One of the first three columns holds NaN or infinity after a cast to float32. Other columns are not read.

    The scorer refuses a file with even one such position.
    """
    coordinates = require_value(profile.coordinates, "the coordinates")
    rows = np.flatnonzero(~find_finite_points(coordinates))
    if len(rows):
        yield Violation(
            f"/obsm/{contract.coordinates.key}",
            f"The position is NaN or infinite, as float32, in {format_count(len(rows), 'cell')}: "
            f"{format_cells(profile, rows)}.",
            count=len(rows),
            examples=take_examples(map(profile.obs.get_name, rows)),
        )


@register_rule(
    "coords-degenerate",
    severity="warning",
    remedy="Predict all three axes, and keep z when you join sections.",
    is_applicable=_requires_coordinates,
    suppressed_by=(*_UNREADABLE_CODES, "coords-nonfinite"),
)
def check_coordinates_dimensionality(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """The cells lie at one point, on one line or in one plane, or many of them coincide or have the same x, y or z.

    The metrics of shape compare volumes, and such cells fill no volume.
    """
    coordinates = require_value(profile.coordinates, "the coordinates")
    if len(coordinates) <= 3:
        return
    inliers = trim_outlier_points(coordinates)
    dimension_count = _count_dimensions(inliers)
    location = f"/obsm/{contract.coordinates.key}"
    if dimension_count < 3:
        subspace = ("at one point", "on one line", "in one plane")[dimension_count]
        message = f"All or nearly all of the {len(coordinates):,} cells lie {subspace}."
        yield Violation(location, message, count=len(coordinates))
    elif violation := (
        _check_coincident_cells(coordinates, inliers, location) or _check_coplanar_cells(coordinates, location)
    ):
        yield violation


def _check_coincident_cells(coordinates: Float32Array, inliers: Float64Array, location: str) -> Violation | None:
    min_count = max(_MIN_COINCIDENT_CELL_COUNT, len(coordinates) // 100)
    first_rows, counts = count_coincident_points(coordinates, float(np.ptp(inliers, axis=0).max()), min_count)
    cell_count = int(counts.sum())
    if cell_count < _MAX_COINCIDENT_FRACTION * len(coordinates):
        return None
    position = f"({', '.join(f'{value:.4g}' for value in coordinates[first_rows[0]])})"
    positions = f"one point, {position}" if len(counts) == 1 else f"only {len(counts)} points, such as {position}"
    message = f"{cell_count:,} of the {len(coordinates):,} cells lie at or very near {positions}."
    remedy = "Give each cell its own position. Look for a default value that stands in for missing positions."
    return Violation(location, message, remedy, count=cell_count)


def _check_coplanar_cells(coordinates: Float32Array, location: str) -> Violation | None:
    for axis_name, values in zip("xyz", coordinates.T, strict=True):
        median = compute_median(values)
        cell_count = int(np.count_nonzero(values == median))
        if cell_count >= max(_MIN_COINCIDENT_CELL_COUNT, _MAX_COPLANAR_FRACTION * len(values)):
            message = f"{cell_count:,} of the {len(values):,} cells lie in one plane, at {axis_name} = {median:.4g}."
            return Violation(location, message, count=cell_count)
    return None


def _count_dimensions(inliers: Float64Array) -> int:
    """Count the principal axes whose extent exceeds both the relative threshold and the float32 rounding error."""
    rounding_error = float(np.finfo(np.float32).eps) * np.abs(inliers).max()
    extents = compute_principal_extents(inliers)
    return int((extents > max(thresholds.MIN_EXTENT_RATIO * extents[0], rounding_error)).sum())
