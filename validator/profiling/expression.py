"""Profile X and the layers through a `MatrixReader`, whether they are on disk or in memory."""

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vecheck.arrays import Float32Array
from vecheck.h5ad.copies import create_matrix_copy
from vecheck.h5ad.matrices import MatrixReader
from vecheck.h5ad.read_options import BlockAccumulator, BlockSum, ReadOptions
from vecheck.profiling.cell_stats import compute_population_stats
from vecheck.profiling.gene_stats import (
    GeneMoments,
    compute_gene_moments,
    estimate_uniform_noise_std,
    find_constant_genes,
)
from vecheck.profiling.matrix_scan import MatrixScan, scan_matrix
from vecheck.profiling.normalization.detect import diagnose_scale
from vecheck.profiling.profile import ExpressionProfile, FileProfile, LayerProfile, VarProfile
from vecheck.schemas import Contract

if TYPE_CHECKING:
    from vecheck.profiling.stage_comparison.comparison import StageComparison
    from vecheck.profiling.stage_comparison.panel_reader import CellSampler
    from vecheck.profiling.stage_comparison.summary import StageSummary

_MAX_COMPARABLE_VALUE = 1e15  # its square does not overflow float32
_MAX_CANDIDATE_LAYERS = 4
_MIN_CORRELATION_CELLS = 8
_MIN_CORRELATION_VALUES = 500


class _ComparisonCollectors(NamedTuple):
    """What a comparison with stages collects from a pass over X."""

    sampler: CellSampler
    cell_checksums: BlockSum

    def list_accumulator_factories(self) -> list[Callable[[], BlockAccumulator]]:
        """Omit the sampler of counts, which makes its own pass once their totals are known."""
        sampler_factories = [] if self.sampler.reader.has_counts else [self.sampler.create_accumulator]
        return [self.cell_checksums.create_accumulator, *sampler_factories]


def add_x_profile(
    profile: FileProfile,
    matrix: MatrixReader,
    contract: Contract,
    read_options: ReadOptions,
    stages: list[StageSummary],
) -> FileProfile:
    """Return `profile` with the statistics of X, and with its comparisons with `stages`."""
    expects_counts = contract.expression.values == "counts"
    collectors = _create_collectors(profile.var, matrix, contract, read_options, stages)
    observer_factories = collectors.list_accumulator_factories() if collectors else []
    matrix_copy = create_matrix_copy(matrix) if read_options.keep_copy and not expects_counts else None
    if matrix_copy:
        observer_factories.append(lambda: matrix_copy)
    scan = scan_matrix(
        matrix,
        read_options,
        contract.expression.target_sum,
        expects_counts=expects_counts,
        observer_factories=observer_factories,
    )
    get_gene_moments = cache(partial(compute_gene_moments, matrix, read_options))
    x = _analyze_scan(scan, matrix, profile.var, contract, read_options, get_gene_moments)
    profile = profile._replace(x=x._replace(matrix_copy=matrix_copy))
    return _add_comparisons(profile, collectors, contract, stages, get_gene_moments)


def _analyze_scan(
    scan: MatrixScan,
    matrix: MatrixReader,
    var: VarProfile,
    contract: Contract,
    read_options: ReadOptions,
    get_gene_moments: Callable[[], GeneMoments],
) -> ExpressionProfile:
    """Derive the statistics of X. `get_gene_moments` costs another pass, so it is called only if needed."""
    target_sum = contract.expression.target_sum
    expects_counts = scan.expects_counts
    population = None if scan.nonfinite.count else compute_population_stats(matrix, scan, read_options, target_sum)
    profile = ExpressionProfile(scan, population_stats=population)
    if not expects_counts:
        is_degenerate = population and (
            population.is_collapsed or population.has_low_variance or population.trailing_zero_gene_count
        )
        diagnosis = diagnose_scale(
            matrix, scan, read_options, target_sum, get_gene_moments, has_cell_variation=not is_degenerate
        )
        profile = profile._replace(scale_diagnosis=diagnosis)
    if var.names and not var.matches_panel:
        duplicates = _find_conflicting_duplicates(var.names, scan, get_gene_moments)
        profile = profile._replace(conflicting_duplicate_genes=duplicates)
    if scan.is_finite_nonnegative and scan.size:
        profile = profile._replace(
            constant_genes=find_constant_genes(scan, get_gene_moments),
            uniform_noise_std=None if expects_counts else estimate_uniform_noise_std(scan),
        )
    return profile


def _find_conflicting_duplicates(
    gene_names: list[str], scan: MatrixScan, get_gene_moments: Callable[[], GeneMoments]
) -> frozenset[str]:
    """Return the duplicate gene names whose columns differ in their sampled values or in their moments."""
    first_columns: dict[str, int] = {}
    column_pairs = [
        (column, first_columns[name])
        for column, name in enumerate(gene_names)
        if first_columns.setdefault(name, column) != column
    ]
    if not (column_pairs and scan.size):
        return frozenset()
    moments = get_gene_moments()
    signatures = np.vstack([scan.sample.rows, moments.means, moments.variances])
    duplicates, originals = np.array(column_pairs).T
    is_equal = np.isclose(signatures[:, duplicates], signatures[:, originals], rtol=1e-9, atol=1e-12).all(axis=0)
    return frozenset(gene_names[column] for column in duplicates[~is_equal])


def add_stage_comparisons(
    profile: FileProfile,
    matrix: MatrixReader,
    contract: Contract,
    read_options: ReadOptions,
    stages: list[StageSummary],
) -> FileProfile:
    """Return `profile`, whose X was scanned without stages, with its comparisons with `stages`."""
    if collectors := _create_collectors(profile.var, matrix, contract, read_options, stages):
        first_factory, *other_factories = collectors.list_accumulator_factories()
        read_options.accumulate_blocks(matrix, first_factory, observer_factories=other_factories)
    get_gene_moments = cache(partial(compute_gene_moments, matrix, read_options))
    return _add_comparisons(profile, collectors, contract, stages, get_gene_moments)


def _create_collectors(
    var: VarProfile, matrix: MatrixReader, contract: Contract, read_options: ReadOptions, stages: list[StageSummary]
) -> _ComparisonCollectors | None:
    """Return None if there is no stage, or if the genes or the number of cells prevent a comparison."""
    if not (stages and var.names and var.matches_panel and matrix.shape[1] == len(var.names)):
        return None
    # Deferred: only a check against stages needs these modules.
    from vecheck.profiling.change import create_cell_checksums
    from vecheck.profiling.stage_comparison.comparison import MIN_COMPARISON_CELLS, create_comparison_sampler
    from vecheck.profiling.stage_comparison.panel_reader import PanelReader

    if matrix.shape[0] < MIN_COMPARISON_CELLS:
        return None
    reader = PanelReader(matrix, read_options, has_counts=contract.expression.values == "counts")
    return _ComparisonCollectors(create_comparison_sampler(reader, stages), create_cell_checksums(matrix.shape[0]))


def _has_comparable_values(scan: MatrixScan) -> bool:
    has_negative_counts = scan.expects_counts and scan.negative.count
    return not (scan.nonfinite.count or has_negative_counts) and scan.max_value < _MAX_COMPARABLE_VALUE


def _add_comparisons(
    profile: FileProfile,
    collectors: _ComparisonCollectors | None,
    contract: Contract,
    stages: list[StageSummary],
    get_gene_moments: Callable[[], GeneMoments],
) -> FileProfile:
    """Return `profile` with one comparison for each of `stages`, or with none if X is not comparable."""
    scan = profile.x.scan
    comparisons: list[StageComparison] = []
    change = None
    if collectors and scan and profile.var.names and _has_comparable_values(scan):
        from vecheck.profiling.change import count_distinct_cells, summarize_change
        from vecheck.profiling.stage_comparison.comparison import compare_with_stages

        sampler, cell_checksums = collectors
        reader = sampler.reader
        if reader.has_counts:
            reader.set_normalization(contract.expression.target_sum, scan.cell_totals)
        comparisons = compare_with_stages(sampler, profile.var.names, profile.coordinates, stages, get_gene_moments)
        change = summarize_change(
            comparisons,
            scan,
            profile.var.names,
            get_gene_moments,
            distinct_cell_count=count_distinct_cells(reader.matrix, cell_checksums, reader.read_options),
            knockout_gene=contract.knockout,
        )
    stage_profile = profile.stages._replace(are_provided=bool(stages), comparisons=comparisons, change=change)
    return profile._replace(stages=stage_profile)


def profile_raw_layer(
    raw_matrix: MatrixReader, x: ExpressionProfile, contract: Contract, read_options: ReadOptions
) -> LayerProfile:
    """Scan the layer of raw counts, and correlate it with X."""
    target_sum = contract.expression.target_sum
    raw_scan = scan_matrix(raw_matrix, read_options, target_sum, expects_counts=True)
    return LayerProfile(raw_scan, _correlate_with_counts(x.scan, raw_scan, target_sum) if x.scan else None)


@np.errstate(all="ignore")
def _correlate_with_counts(x_scan: MatrixScan, raw_scan: MatrixScan, target_sum: float) -> float | None:
    """Correlate X with the log-normalized counts. Both are centered per gene, so unrelated cells give about 0."""
    counts = raw_scan.sample.rows
    if counts.size < _MIN_CORRELATION_VALUES or len(counts) < _MIN_CORRELATION_CELLS:
        return None
    expected = np.log1p(counts * (np.float32(target_sum) / np.maximum(counts.sum(axis=1, keepdims=True), 1)))
    expected -= expected.mean(axis=0)
    actual = x_scan.sample.rows - x_scan.sample.rows.mean(axis=0)
    actual_squared_norm = _sum_products(actual, actual)
    if not 1e-6 * actual.size < actual_squared_norm < np.inf:
        return None
    norm_product: float = (actual_squared_norm * _sum_products(expected, expected)) ** 0.5
    return _sum_products(actual, expected) / max(norm_product, 1e-12)


def _sum_products(left: Float32Array, right: Float32Array) -> float:
    return float(np.einsum("ij,ij->", left, right))


def select_candidate_layers(x: ExpressionProfile, layer_names: list[str]) -> list[str]:
    """Return the layers to test for the intended values if X is on a wrong scale, and otherwise none."""
    scan = x.scan
    has_scale_mismatch = x.scale_diagnosis and not x.scale_diagnosis.has_expected_scale
    has_wrong_scale = scan and (scan.is_centered or scan.fractional.count or has_scale_mismatch)
    return layer_names[:_MAX_CANDIDATE_LAYERS] if has_wrong_scale else []


def has_expected_scale(layer: MatrixReader, contract: Contract, read_options: ReadOptions) -> bool:
    """Scan `layer`, and return whether its values are on the scale that `contract` requires of X."""
    target_sum = contract.expression.target_sum
    expects_counts = contract.expression.values == "counts"
    scan = scan_matrix(layer, read_options, target_sum, expects_counts=expects_counts)
    return bool(
        scan.nonzero_count
        and scan.is_finite_nonnegative
        and (not scan.fractional.count if expects_counts else scan.has_cell_totals(target_sum))
    )
