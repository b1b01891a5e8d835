"""How the cells of a released stage are measured: a gene's detection rate and non-zero values, given its mean.

Gene means change from one stage to the next, but their relation to these statistics does not.
"""

from typing import Any

import numpy as np
from scipy import sparse

from vecheck.arrays import Float32Array, Float64Array, IndexArray, make_even_slices, sample_stratified_rows
from vecheck.schemas import VecheckError
from vecheck.scoring.dataset import ExpressionMatrix, to_dense
from vecheck.threads import map_in_parallel

MAX_MODEL_CELLS = 1000
_TREND_BIN_COUNT = 20
_PRIOR_CELL_COUNT = 5  # the weight of the trend against a gene's own non-zero values
_MAX_TEMPLATE_FOLD_CHANGE = 2  # beyond this change of its mean, a gene takes the values of another gene

_VALUES_PER_BLOCK = 1 << 21
_MAX_TESTED_CELLS = 500
_MAX_LATTICE_CELLS = 50
_LATTICE_TOLERANCE = 0.02  # in counts; 4% of arbitrary values are this close to an integer
_MIN_LATTICE_FRACTION = 0.9
_MAX_CALIBRATED_OFFSET = 0.1  # calibrating measured cells with 0.3 added to every value cost 4 to 6 points
# Relative to the expectation at their gene means, cells with fold changes stay within these limits.
_MAX_DETECTION_ODDS_RATIO = 1.4
_MIN_VARIANCE_RATIO = 0.75
# Real later stages reach 1.05. Calibrating sums of neighbouring cells gained points in every case above this ratio.
_MAX_COUNT_DETECTION_ODDS_RATIO = 2
# A model may predict only some genes. They need calibration if they hold this fraction of the expected variance.
_MAX_SMOOTH_GENE_FRACTION = 0.03
_SMOOTH_GENE_VARIANCE_RATIO = 0.5
_SMOOTH_GENE_ODDS_RATIO = 4


class MeasurementModel:
    """Per-gene statistics of released cells, and their trends over the gene mean.

    Attributes:
        cells: The log-normalized released cells, cells × genes.
        means: The mean of each gene.
        variances: The variance of each gene.

    Raises:
        VecheckError: `cells` has no non-zero value.
    """

    def __init__(self, cells: sparse.csr_array) -> None:
        if not cells.nnz:
            raise VecheckError("The released stage is zero in every gene of the panel. Pass another one as `against`.")
        self.cells = cells.tocsc()
        self._nonzero_counts = np.diff(self.cells.indptr)
        self.means = self.cells.sum(axis=0, dtype=np.float64) / cells.shape[0]
        self.variances = self.cells.power(2).sum(axis=0, dtype=np.float64) / cells.shape[0] - self.means**2
        # Non-negative float32 values sort like their bit patterns, so one sort orders every gene's values.
        sort_keys = np.repeat(np.arange(cells.shape[1]) << 32, self._nonzero_counts) | ~self.cells.data.view(np.uint32)
        self._descending_values = (~np.sort(sort_keys).astype(np.uint32)).view(np.float32)

    def _evaluate_trend(self, gene_values: Float64Array, means: Float64Array) -> Float64Array:
        """Average `gene_values` in bins of the released gene means, and interpolate at `means`."""
        bins = (np.sqrt(self.means / self.means.max()) * _TREND_BIN_COUNT).astype(np.intp)
        weights = np.bincount(bins, self._nonzero_counts)
        used_bins: IndexArray = np.flatnonzero(weights)
        bin_sums = [np.bincount(bins, values * self._nonzero_counts) for values in (self.means, gene_values)]
        bin_means, bin_values = (sums.take(used_bins) / weights.take(used_bins) for sums in bin_sums)
        trend: Float64Array = np.interp(means, bin_means, bin_values)
        return trend

    def predict_detection_rates(self, means: Float64Array) -> Float64Array:
        """Return the fraction of cells in which each gene would be non-zero, if the genes had `means`."""
        # A gap is the mean of a gene's non-zero values minus its mean. It is 0 for a gene that is always detected.
        gaps = self.means * (self.cells.shape[0] / np.maximum(self._nonzero_counts, 1) - 1) + 1e-6
        own_weights = self._nonzero_counts / (self._nonzero_counts + _PRIOR_CELL_COUNT)
        gap_ratios = 1 + own_weights * (gaps / self._evaluate_trend(gaps, self.means) - 1)
        rates: Float64Array = means / (means + gap_ratios * self._evaluate_trend(gaps, means))
        return rates

    def select_template_genes(self, means: Float64Array) -> IndexArray:
        """Return the released gene that supplies each gene's values: itself, or else one with a similar mean."""
        detected_genes = np.flatnonzero(self._nonzero_counts)
        detected_genes = detected_genes[np.argsort(self.means[detected_genes])]
        nearest_genes = detected_genes[self.means[detected_genes[:-1]].searchsorted(means)]
        is_similar = np.maximum(means, self.means) < _MAX_TEMPLATE_FOLD_CHANGE * np.minimum(means, self.means)
        return np.where(is_similar, np.arange(len(means)), nearest_genes)

    def compute_quantiles(self, genes: IndexArray, quantile_counts: IndexArray) -> Float32Array:
        """Concatenate `quantile_counts` evenly spaced quantiles of the non-zero values of each gene, descending."""
        steps = self._nonzero_counts[genes] / quantile_counts
        starts = np.cumsum(quantile_counts) - quantile_counts
        indices = np.repeat(steps, quantile_counts) * np.arange(quantile_counts.sum())
        indices += np.repeat(self.cells.indptr[genes] + steps * (0.5 - starts), quantile_counts)
        quantiles: Float32Array = self._descending_values.take(indices.astype(np.intp))
        return quantiles

    def is_measured(self, x: ExpressionMatrix) -> bool:
        """Return whether `x` has the zeros that its means imply, and is normalized counts or has their variance.

        Normalized counts with a large constant offset pass too. `variogram` does not see the offset, but would see the
        detections that replace it.
        """
        lattice_rows = to_dense(x[sample_stratified_rows(x.shape[0], _MAX_LATTICE_CELLS)])
        if (offset := lattice_rows.min()) > _MAX_CALIBRATED_OFFSET and _are_normalized_counts(lattice_rows - offset):
            return True
        rows = sample_stratified_rows(x.shape[0], _MAX_TESTED_CELLS)
        row_slices = make_even_slices(len(rows), 1 + len(rows) * x.shape[1] // _VALUES_PER_BLOCK)
        block_sums = map_in_parallel(lambda row_slice: _sum_gene_stats(to_dense(x[rows[row_slice]])), row_slices)
        means, mean_squares, detection_rates = np.sum(block_sums, axis=0) / len(rows)
        variances = mean_squares - means**2
        expected_rates = self.predict_detection_rates(means)
        # Sums of several cells' counts are normalized counts too, but have too few zeros.
        is_lattice = _are_normalized_counts(lattice_rows)
        max_odds_ratio = _MAX_COUNT_DETECTION_ODDS_RATIO if is_lattice else _MAX_DETECTION_ODDS_RATIO
        if _exceeds_odds_ratio(detection_rates.mean(), expected_rates.mean(), max_odds_ratio):
            return False
        expected_variances = means * self._evaluate_trend(self.variances / np.maximum(self.means, 1e-30), means)
        # Fold changes of measured values can lower a gene's variance too, but they do not remove its zeros.
        released_rates = np.maximum(expected_rates, self._nonzero_counts / self.cells.shape[0])
        is_smooth_gene = (variances < _SMOOTH_GENE_VARIANCE_RATIO * expected_variances) & _exceeds_odds_ratio(
            detection_rates, released_rates, _SMOOTH_GENE_ODDS_RATIO
        )
        return is_lattice or bool(
            variances.sum() >= _MIN_VARIANCE_RATIO * expected_variances.sum()
            and expected_variances @ is_smooth_gene <= _MAX_SMOOTH_GENE_FRACTION * expected_variances.sum()
        )


def _sum_gene_stats(block: Float32Array) -> Float64Array:
    """Return each gene's sum, sum of squares and number of non-zero values, shape (3, genes)."""
    sums = [block.sum(axis=0), np.einsum("ij,ij->j", block, block), np.count_nonzero(block, axis=0)]
    return np.array(sums, np.float64)


def _exceeds_odds_ratio(rates: Any, expected_rates: Any, odds_ratio: float) -> Any:
    return rates * (1 - expected_rates) > odds_ratio * expected_rates * (1 - rates)


def _are_normalized_counts(rows: Float32Array) -> bool:
    """Return whether the linear values of each row are integer multiples of its smallest one."""
    is_positive = rows > 0
    min_values = np.where(is_positive, rows, np.inf).min(axis=1)
    units = np.repeat(np.expm1(min_values, dtype=np.float64), np.count_nonzero(is_positive, axis=1))
    counts = np.expm1(rows[is_positive], dtype=np.float64) / units
    # The limit excludes ratios to a tiny value, which are integers only through rounding.
    is_integer = (np.abs(counts - np.rint(counts)) < _LATTICE_TOLERANCE) & (counts < 1e5)
    return bool(is_integer.sum() >= _MIN_LATTICE_FRACTION * len(counts))
