"""Near-duplicate detection: copies of reference cells, and cells that two predictions have in common.

Matching by correlation tolerates noise, dropout and downsampling. Predictions are compared through a short sketch of
each cell, and a hash index avoids comparing all pairs of predictions.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from vecheck.arrays import BoolArray, Float32Array, IndexArray, sample_stratified_rows, standardize_rows

_CALIBRATION_CELL_COUNT = 1000
_RUNNER_UP_RANK = 8  # real data contains a few identical cells, so the margin is not measured to the second-best match
_DUPLICATE_CORRELATION = 0.99  # a match above this is a duplicate, even where real cells correlate as strongly
_CORRELATIONS_PER_BLOCK = 1 << 22

SKETCH_DIMENSION = 32
BYTES_PER_SKETCH = 2 * SKETCH_DIMENSION
LANDMARK_COUNT = 256  # indexed cells per prediction: a 2% subset still contains about five
MIN_SHARED_FRACTION = 0.2  # `python -m tests.detection_benchmark copies` shows the margin on each side
_PROBE_COUNT = 200
_INITIAL_PROBE_COUNT = 40
_MAX_PREDICTIONS_PER_KEY = 8
_TOP_CANDIDATE_COUNT = 3
_MIN_VOTE_COUNT = 2
# Noise of 0.001 rarely crosses a quantization step, but another team's transformation of the same cell does.
_QUANTIZATION_STEPS_PER_UNIT = 64

# A distance is 1 minus the correlation of two sketches, which is half their squared Euclidean distance.
_MIN_DISTANCE = 1e-6  # the resolution of float32
# The ratios divide another distance by the distance to the best match.
_MIN_RUNNER_UP_RATIO = 5  # unrelated cells, even smoothed ones, rarely reach 2
_MIN_RELEASED_RATIO = 4  # two teams' transformations of a released cell are further from each other than from it
_SAME_TRANSFORM_RELEASED_RATIO = 400  # the two transformations agree to within 5%
_MIN_DERIVED_FRACTION = 0.25  # of the matched cells; about 5% of new cells appear derived by chance
_MIN_SAME_TRANSFORM_FRACTION = 0.9  # one public method on two samples of the released cells overlaps less

type HashKeyArray = NDArray[np.uint64]


def _select_top_k(values: Float32Array, top_k: int) -> Float32Array:
    """Return the `top_k` largest values of each row, unordered. `values` is partitioned in place."""
    start = max(values.shape[1] - top_k, 0)
    values.partition(start, axis=1)
    return values[:, start:]


def compute_top_correlations(
    rows: Float32Array, reference_rows: Float32Array, top_k: int = _RUNNER_UP_RANK
) -> Float32Array:
    """Return each row's `top_k` correlations with `reference_rows`, ascending. Both inputs must be standardized."""
    top_correlations = np.empty((len(rows), 0), np.float32)
    step = max(1, _CORRELATIONS_PER_BLOCK // max(len(rows), 1))
    for start in range(0, len(reference_rows), step):
        merged = np.hstack([top_correlations, _select_top_k(rows @ reference_rows[start : start + step].T, top_k)])
        top_correlations = _select_top_k(merged, top_k)
    return np.sort(top_correlations, axis=1)


class NearDuplicateDetector:
    """Detects copies of reference cells by the margin between a cell's best and runner-up correlations.

    A copy's margin is over twice the 99th percentile of the reference cells' margins. A high correlation alone is not
    sufficient: smoothed cells have one too, and so do all cells of a type that has a single reference cell.
    """

    def __init__(self, reference_rows: Float32Array) -> None:
        self._reference_rows = standardize_rows(reference_rows)
        calibration_rows = self._reference_rows[sample_stratified_rows(len(reference_rows), _CALIBRATION_CELL_COUNT)]
        correlations, margins = self._match_rows(calibration_rows, skip_count=1)
        is_unique = correlations < _DUPLICATE_CORRELATION
        self._correlation_threshold, self._margin_threshold = (
            float(np.quantile(values[is_unique], 0.99)) if is_unique.any() else 1.0
            for values in (correlations, margins)
        )

    def find_duplicates(self, rows: Float32Array) -> BoolArray:
        """Return a mask of the `rows` that are copies of a reference cell."""
        return self._classify_matches(*self._match_rows(standardize_rows(rows)))

    def find_possible_duplicates(self, rows: Float32Array) -> BoolArray:
        """Return a mask of the copies, and of the `rows` whose best correlation exceeds that of 99% of real cells."""
        correlations, margins = self._match_rows(standardize_rows(rows))
        is_close = (correlations > self._correlation_threshold) & (margins > self._margin_threshold / 2)
        return self._classify_matches(correlations, margins) | is_close

    def _match_rows(self, rows: Float32Array, skip_count: int = 0) -> tuple[Float32Array, Float32Array]:
        """Return each row's best correlation and its margin. A `skip_count` of 1 excludes a row's self-match."""
        top_correlations = compute_top_correlations(rows, self._reference_rows, _RUNNER_UP_RANK + skip_count)
        best_correlations = top_correlations[:, max(top_correlations.shape[1] - 1 - skip_count, 0)]
        return best_correlations, best_correlations - top_correlations[:, 0]

    def _classify_matches(self, correlations: Float32Array, margins: Float32Array) -> BoolArray:
        is_near_exact = (correlations > _DUPLICATE_CORRELATION) & (margins > 1 - correlations)
        is_duplicate: BoolArray = (margins > 2 * self._margin_threshold) | is_near_exact
        return is_duplicate


def _compute_hash_keys(sketches: Float32Array) -> HashKeyArray:
    """Return the unique keys of `sketches`, two per cell.

    The sign key is robust to noise. The quantized key distinguishes different transformations of one released cell.
    """
    sign_keys = np.packbits(sketches > 0, axis=1).view("<u4").astype(np.uint64)
    quantized_keys = np.rint(sketches[:, :8] * _QUANTIZATION_STEPS_PER_UNIT).astype(np.int8).view("<u8")
    return np.unique(np.concatenate([sign_keys, quantized_keys]))


class LandmarkIndex:
    """An inverted index from hash keys to predictions, which are identified by their index in `landmarks`."""

    def __init__(self, landmarks: Sequence[Float32Array]) -> None:
        keys_per_prediction = [_compute_hash_keys(sketches) for sketches in landmarks]
        keys = np.concatenate(keys_per_prediction)
        order = np.argsort(keys, kind="stable")
        self._keys = keys[order]
        self._prediction_indices = np.repeat(np.arange(len(landmarks)), list(map(len, keys_per_prediction)))[order]

    def find_candidates(self, sketches: Float32Array, before_index: int) -> list[int]:
        """Return the indices below `before_index` of the predictions that may share cells with `sketches`.

        These are the few with the most matching keys, and the earliest with at least half as many, because the others
        may all be copies of it.
        """
        matches = self._look_up_keys(_compute_hash_keys(sketches))
        votes = np.bincount(matches[matches < before_index], minlength=1)
        top_indices: IndexArray = np.argsort(-votes, kind="stable")[:_TOP_CANDIDATE_COUNT]
        earliest_index = int(np.argmax(2 * votes >= votes.max()))
        return sorted({index for index in (*top_indices.tolist(), earliest_index) if votes[index] >= _MIN_VOTE_COUNT})

    def _look_up_keys(self, keys: HashKeyArray) -> IndexArray:
        starts = self._keys.searchsorted(keys)
        stops = self._keys.searchsorted(keys, "right")
        is_present = stops > starts
        entries = starts[is_present, None] + np.arange(_MAX_PREDICTIONS_PER_KEY)
        is_match: BoolArray = entries < stops[is_present, None]
        matches: IndexArray = self._prediction_indices.take(entries[is_match])
        return matches


def _to_distances(correlations: Float32Array) -> Float32Array:
    distances: Float32Array = np.maximum(1 - correlations, _MIN_DISTANCE)
    return distances


class ReleasedSketches:
    """The sketches of the released stages, which every team has. They are loaded when two predictions first match."""

    def __init__(self, load_sketches: Callable[[], list[Float32Array]]) -> None:
        self._load_sketches = load_sketches

    @cached_property
    def stage_sketches(self) -> list[Float32Array]:
        """One array per stage, cells × `SKETCH_DIMENSION`."""
        return self._load_sketches()

    @cached_property
    def _detectors(self) -> list[tuple[NearDuplicateDetector, NearDuplicateDetector]]:
        return [
            (NearDuplicateDetector(stage), NearDuplicateDetector(stage - stage.mean(axis=0)))
            for stage in self.stage_sketches
        ]

    def compute_nearest_distances(self, sketches: Float32Array) -> Float32Array:
        """Return the correlation distance from each sketch to the nearest released cell."""
        return _to_distances(np.max([(sketches @ stage.T).max(axis=1) for stage in self.stage_sketches], axis=0))

    def find_derived_cells(self, sketches: Float32Array, centroid: Float32Array) -> BoolArray:
        """Return a mask of the `sketches` that derive from a released cell.

        Subtracting the prediction's `centroid` makes the match invariant to a shift that was applied to all cells.
        """
        stage_masks = [
            uncentered.find_possible_duplicates(sketches) | centered.find_possible_duplicates(sketches - centroid)
            for uncentered, centered in self._detectors
        ]
        is_derived: BoolArray = np.any(stage_masks, axis=0)
        return is_derived


def _compute_matched_fraction(
    probes: Float32Array, centroid: Float32Array, earlier_sketches: Float32Array, released: ReleasedSketches
) -> float:
    distances = _to_distances(compute_top_correlations(probes, earlier_sketches))
    matches = np.flatnonzero(distances[:, -1] * _MIN_RUNNER_UP_RATIO < distances[:, 0])
    if not (len(matches) and released.stage_sketches):
        return len(matches) / len(probes)
    released_ratios = released.compute_nearest_distances(probes[matches]) / distances[matches, -1]
    unreleased_matches = matches[released_ratios > _MIN_RELEASED_RATIO]
    sample = probes[unreleased_matches[:_INITIAL_PROBE_COUNT]]
    if len(sample) and released.find_derived_cells(sample, centroid).mean() >= _MIN_DERIVED_FRACTION:
        same_transform_fraction = float(np.sum(released_ratios > _SAME_TRANSFORM_RELEASED_RATIO)) / len(probes)
        return same_transform_fraction if same_transform_fraction >= _MIN_SAME_TRANSFORM_FRACTION else 0.0
    return len(unreleased_matches) / len(probes)


def estimate_shared_fraction(
    sketches: Float32Array, earlier_sketches: Float32Array, released_sketches: ReleasedSketches
) -> float:
    """Estimate the fraction of `sketches` that match `earlier_sketches`, excluding cells from a released stage.

    `sketches` must be in random order. A short prefix is probed first, because most candidates share no cells.
    """
    centroid = sketches.mean(axis=0)
    fraction = _compute_matched_fraction(sketches[:_INITIAL_PROBE_COUNT], centroid, earlier_sketches, released_sketches)
    if fraction >= MIN_SHARED_FRACTION / 4:
        return _compute_matched_fraction(sketches[:_PROBE_COUNT], centroid, earlier_sketches, released_sketches)
    return fraction


def serialize_sketches(sketches: Float32Array) -> bytes:
    """Encode `sketches` as little-endian float16, `BYTES_PER_SKETCH` bytes per cell."""
    return sketches.astype("<f2").tobytes()


def deserialize_sketches(data: bytes) -> Float32Array:
    """Decode and standardize sketches. The result is finite for any `data`."""
    row_count = len(data) // BYTES_PER_SKETCH
    values = np.frombuffer(data, "<f2", row_count * SKETCH_DIMENSION).astype(np.float32)
    return standardize_rows(np.where(np.abs(values) <= 1, values, 0).reshape(row_count, SKETCH_DIMENSION))
