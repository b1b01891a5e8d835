"""Summarize how a prediction differs from the released stages. The summary decides no verdict."""

from collections.abc import Callable, Sequence

import numpy as np

from vecheck.arrays import Float64Array, IndexArray, find_run_boundaries
from vecheck.h5ad.matrices import MatrixReader
from vecheck.h5ad.read_options import BlockSum, ReadOptions
from vecheck.profiling.gene_stats import GeneMoments
from vecheck.profiling.matrix_scan import MatrixScan, compute_cell_hashes
from vecheck.profiling.stage_comparison.comparison import StageComparison
from vecheck.schemas.report import ChangeSummary, GeneChange, KnockoutChange

_LISTED_GENE_COUNT = 10  # per direction
_DECIMAL_PLACES = 4  # drops the digits that depend on the summation order
# A pass over more non-zero values is slow relative to a check, so the moments of the compared sample replace it.
_MAX_FULL_PASS_ENTRIES = 5_000_000
_MIN_COPIED_FRACTION = 0.99  # below 1, because a cell without any of the compared genes never counts as copied


def summarize_change(
    comparisons: Sequence[StageComparison],
    scan: MatrixScan,
    gene_names: list[str],
    get_gene_moments: Callable[[], GeneMoments],
    *,
    distinct_cell_count: int,
    knockout_gene: str | None,
) -> ChangeSummary:
    """Measure the change from the stage of the last of `comparisons`, which are in chronological order."""
    latest = comparisons[-1]
    stage = latest.stage
    moments = latest.gene_moments
    cell_count = len(latest.sampled_cell_indices)
    # The moments of all cells are those of the stored values, so they do not apply to counts.
    if cell_count < scan.shape[0] and scan.nonzero_count <= _MAX_FULL_PASS_ENTRIES and not scan.expects_counts:
        moments, cell_count = get_gene_moments(), scan.shape[0]
    stage_means = stage.gene_means.astype(np.float64)
    differences = _round_values(moments.means - stage_means)
    previous_stage = comparisons[-2].stage if len(comparisons) > 1 else None
    stage_detected_count = float(stage.detection_rates.sum(dtype=np.float64))
    copied_stages = [item.stage.name for item in comparisons if item.copied_cell_fraction >= _MIN_COPIED_FRACTION]
    # model_construct avoids building the pydantic validators, which is slow.
    return ChangeSummary.model_construct(
        stage=stage.name,
        sampled_cell_count=cell_count,
        genes_up=_list_gene_changes(_find_largest_positive(differences), differences, gene_names),
        genes_down=_list_gene_changes(_find_largest_positive(-differences), differences, gene_names),
        previous_stage=previous_stage and previous_stage.name,
        trend_correlation=previous_stage and _correlate_changes(differences, stage_means - previous_stage.gene_means),
        distinct_cell_count=distinct_cell_count,
        detected_gene_ratio=_divide_rounded(float(moments.detection_rates.sum()), stage_detected_count),
        knockout=_measure_knockout(knockout_gene, gene_names, differences, stage_means),
        copied_stage=copied_stages[-1] if copied_stages else None,
    )


def _round_values(values: Float64Array) -> Float64Array:
    return values.round(_DECIMAL_PLACES) + 0.0  # the addition converts -0.0 to 0.0


def _divide_rounded(numerator: float, denominator: float) -> float | None:
    return round(numerator / denominator, _DECIMAL_PLACES) if denominator > 0 else None


def _find_largest_positive(values: Float64Array) -> IndexArray:
    listed_count = min(_LISTED_GENE_COUNT, len(values))
    indices = np.flatnonzero((values > 0) & (values >= np.partition(values, -listed_count)[-listed_count]))
    return indices[np.argsort(-values[indices], kind="stable")[:_LISTED_GENE_COUNT]]


def _list_gene_changes(columns: IndexArray, differences: Float64Array, gene_names: list[str]) -> tuple[GeneChange, ...]:
    return tuple(
        GeneChange.model_construct(gene=gene_names[column], difference=float(differences[column])) for column in columns
    )


def _correlate_changes(differences: Float64Array, trend: Float64Array) -> float | None:
    """Return the Pearson correlation over the genes, or None if either argument is constant."""
    differences, trend = differences - differences.mean(), trend - trend.mean()
    norm_product = float(np.linalg.norm(differences)) * float(np.linalg.norm(trend))
    return _divide_rounded(float((differences * trend).sum()), norm_product)


def _measure_knockout(
    gene: str | None, gene_names: list[str], differences: Float64Array, stage_means: Float64Array
) -> KnockoutChange | None:
    if gene is None:
        return None
    if gene not in gene_names:
        return KnockoutChange.model_construct(gene=gene, difference=None, stage_mean=None)
    column = gene_names.index(gene)
    return KnockoutChange.model_construct(
        gene=gene, difference=float(differences[column]), stage_mean=round(float(stage_means[column]), _DECIMAL_PLACES)
    )


def create_cell_checksums(cell_count: int) -> BlockSum:
    """Return the sum of each cell's bit patterns, modulo 2**32. It is exact, and cheaper than a hash."""
    return BlockSum(
        cell_count, np.uint32, lambda sums, block: block.accumulate_cell_sums(sums, block.values.view(np.uint32))
    )


def count_distinct_cells(matrix: MatrixReader, cell_checksums: BlockSum, read_options: ReadOptions) -> int:
    """Count the distinct rows of `matrix`. Only rows that tie in the completed `cell_checksums` are hashed."""
    checksums = cell_checksums.compute_total() << 1  # drops the top bit, which is all that a stored -0.0 changes
    order = np.argsort(checksums)
    run_lengths = np.diff(find_run_boundaries(checksums[order]))
    is_tied = np.zeros(len(order), bool)
    is_tied[order] = np.repeat(run_lengths > 1, run_lengths)
    tied_hashes = compute_cell_hashes(matrix, read_options, is_tied)[is_tied]
    return int(np.count_nonzero(~is_tied)) + len(set(tied_hashes.tolist()))
