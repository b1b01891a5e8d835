"""The registry of threshold cases, and the cases for imputed values and for comparisons with a released stage."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

import vecheck
from vecheck.fixtures import Embryo
from vecheck.fixtures.expression import normalize_counts
from vecheck.fixtures.samples import Sample, average_by_cell_type, convert_to_sample, make_contract_for_sample
from vecheck.pipeline.stage_summaries import load_stage_summary
from vecheck.pipeline.validate import validate_input


class ThresholdCase(NamedTuple):
    # Builds a file from one parameter, and returns whether its report has the finding.
    probe: Callable[[float], bool]
    positive_input: float
    negative_input: float


THRESHOLD_CASES = {}


def register_case(threshold_name, positive_input, negative_input):
    def register_probe(probe):
        THRESHOLD_CASES[threshold_name] = ThresholdCase(probe, positive_input, negative_input)
        return probe

    return register_probe


def create_rng(seed=0):
    return np.random.default_rng(seed)


def simulate_sample(*args, seed):
    adata = EMBRYO.sample(*args, seed=seed)
    return convert_to_sample(adata, adata.obsm["spatial_3D"])


EMBRYO = Embryo(200, density=0.25)
RELEASED_STAGE = simulate_sample(600, 9.5, seed=0)
REPLICATE = simulate_sample(600, 9.5, seed=1)
LATER_STAGE = simulate_sample(600, 10.5, seed=2)
LARGE_SAMPLE = simulate_sample(4000, seed=3)


def summarize_stage(stage):
    return load_stage_summary(stage.to_anndata(), make_contract_for_sample(stage), lambda: stage.genes)


@cache
def get_released_summary():
    return summarize_stage(RELEASED_STAGE)


def has_finding(text, sample, get_summary=get_released_summary):
    summaries = [get_summary()] if get_summary else []
    report = validate_input(sample.to_anndata(), make_contract_for_sample(sample), stage_summaries=summaries).report
    return any(text in f"{finding.code} {finding.message}" for finding in report.findings)


def replace_counts(sample, counts):
    return sample.replace_x(np.log1p(normalize_counts(counts)))


def make_random_mask(fraction, length=600):
    return create_rng().permutation(length) < fraction * length


@register_case("MAX_CONSTANT_EXPRESSION_FRACTION", 0.28, 0.14)
def probe_mean_imputed_genes(expression_fraction):
    means = LATER_STAGE.x.mean(axis=0)
    is_imputed = np.cumsum(means) <= expression_fraction * means.sum()
    sample = LATER_STAGE.replace_x(np.where(is_imputed, means, LATER_STAGE.x))
    return has_finding("population-constant", sample, get_summary=None)


@register_case("MAX_UNIFORM_NOISE_STD", 0.9, 1.6)
def probe_uniform_noise(gene_stds, shared_weight=0.0):
    independent_noise = create_rng().uniform(-1, 1, (600, 200))
    shared_noise = create_rng(1).uniform(-1, 1, (600, 1))
    noise = gene_stds * (independent_noise + shared_weight * shared_noise) * 3**0.5
    sample = LATER_STAGE.replace_x(np.linspace(3, 5, 200) + noise)
    return has_finding("one profile with noise", sample, get_summary=None)


@register_case("MAX_UNIFORM_NOISE_STD_RATIO", 1.7, 3)
def probe_noise_std_ratio(std_ratio):
    return probe_uniform_noise(np.resize([0.2, 0.2 * std_ratio], 200))


@register_case("SIGNIFICANCE_Z_SCORE", 0.1, 0.12)
def probe_shared_noise(shared_weight):
    return probe_uniform_noise(0.5, shared_weight)


def make_homogeneous_sample(gene_means, seed):
    x = gene_means * create_rng(seed).uniform(0.5, 1.5, (100, len(gene_means)))
    gene_names = tuple(f"g{index:03}" for index in range(len(gene_means)))
    return Sample(x.astype(np.float32), x, np.full(100, "a"), gene_names)


@cache
def summarize_homogeneous_stage(stage_means):
    stage = make_homogeneous_sample(np.array(stage_means), seed=1)
    return summarize_stage(replace_counts(stage, stage.x))


def has_finding_for_means(text, gene_means, stage_means):
    sample = make_homogeneous_sample(gene_means, seed=2)
    return has_finding(text, sample, lambda: summarize_homogeneous_stage(tuple(stage_means)))


@register_case("MIN_GENE_MEAN_CORRELATION", 0.14, 0.33)
def probe_gene_mean_correlation(correlation):
    basis = np.linalg.qr(np.c_[np.ones(100), create_rng().normal(size=(100, 2))])[0]
    stage_offsets, orthogonal_offsets = basis.T[1:] * 10
    offsets = correlation * stage_offsets + (1 - correlation**2) ** 0.5 * orthogonal_offsets
    return has_finding_for_means("released-genes-moved", 4 + 0.2 * offsets, 5 + stage_offsets)


@register_case("MIN_PERMUTED_COLUMNS", 12, 8)
def probe_reversed_panel(gene_count):
    return has_finding_for_means("released-genes-moved", np.linspace(5, 1, gene_count), np.linspace(1, 5, gene_count))


@register_case("PERMUTATION_Z_SCORE", 0.35, 0.7)
def probe_shifted_columns(noise_std):
    stage_means = create_rng().uniform(2, 5, 100)
    gene_means = np.r_[stage_means[:70], stage_means[69:99]] + noise_std * create_rng(3).normal(size=100)
    return has_finding_for_means("off by one", gene_means, stage_means)


@register_case("MIN_SWAPPED_GENE_FRACTION", 0.18, 0.12)
def probe_rank_swap(swapped_fraction, perturbation=0):
    """Swap the highest genes with the lowest, and perturb the ranks of the genes between them."""
    stage_means = np.linspace(2, 5, 200)
    gene_means = stage_means.copy()
    swapped_count = round(40 * swapped_fraction)
    swapped_columns = np.r_[:swapped_count, -swapped_count:0]
    gene_means[swapped_columns] = gene_means[swapped_columns[::-1]]
    gene_means[20:180] += perturbation * np.resize([1, -1], 160)
    return has_finding_for_means("keep their rank", gene_means, stage_means)


@register_case("MIN_STABLE_RANK_FRACTION", 0.23, 0.4)
def probe_rank_stability(perturbation):
    return probe_rank_swap(0.2, perturbation)


def deplete_cell_types(retention_rate, retained_type_count=1):
    """Retain the first cell types and subsample the others. All get one label, so only the depletion decides."""
    is_retained = np.isin(LARGE_SAMPLE.labels, np.unique(LARGE_SAMPLE.labels)[:retained_type_count])
    rows = np.flatnonzero(is_retained | make_random_mask(retention_rate, 4000))
    sample = LARGE_SAMPLE.take(rows[:: 1 + retained_type_count // 2])
    return replace(sample, labels=np.full(len(sample.x), "Blood"))


@register_case("CLUSTER_DEPLETION_FACTOR", 0.01, 0.03)
def probe_cluster_depletion(retention_rate):
    return has_finding("released-types", deplete_cell_types(retention_rate))


@register_case("MAX_DEPLETED_CELL_FRACTION", 2, 3)
def probe_retained_types(retained_type_count):
    return has_finding("released-types", deplete_cell_types(0, retained_type_count))


@register_case("MIN_HETEROGENEITY_RATIO", 0.143, 0.2)
def probe_single_type_heterogeneity(factor_weight):
    sample = deplete_cell_types(0)
    latent_effects = create_rng().normal(size=(len(sample.x), 6)) @ create_rng(1).normal(size=(6, 200))
    counts = create_rng().poisson(sample.counts.mean(axis=0) * np.exp(factor_weight * latent_effects))
    unlabeled = replace(replace_counts(sample, counts), labels=np.full(len(counts), "unknown"))
    return has_finding("of its variety", unlabeled)


@register_case("MIN_COEXPRESSION_RATIO", 0.205, 0.27)
def probe_shuffled_genes(unshuffled_cell_fraction):
    shuffled_counts = create_rng().permuted(REPLICATE.counts, axis=0)
    counts = np.where(make_random_mask(unshuffled_cell_fraction)[:, None], REPLICATE.counts, shuffled_counts)
    return has_finding("released-co-expression", replace_counts(REPLICATE, counts))


@register_case("MIN_WITHIN_CLUSTER_VARIANCE_RATIO", 0.35, 0.7)
def probe_within_type_variance(variance_ratio):
    means = average_by_cell_type(REPLICATE.x, REPLICATE.labels)
    return has_finding("released-spread", REPLICATE.replace_x(means + variance_ratio**0.5 * (REPLICATE.x - means)))


@register_case("MIN_ZERO_FRACTION_RATIO", 0.45, 0.8)
def probe_retained_zeros(retained_fraction):
    is_shifted = create_rng().random(LATER_STAGE.x.shape) > retained_fraction
    return has_finding("released-zeros", LATER_STAGE.replace_x(LATER_STAGE.x + 0.01 * is_shifted))


def mix_samples(first, second, first_fraction):
    return first.replace_x(np.where(make_random_mask(first_fraction)[:, None], first.x, second.x))


@register_case("MAX_UNCHANGED_MEAN_SQUARED_Z_SCORE", 0.95, 0.75)
def probe_unchanged_means(replicate_fraction):
    return has_finding("to within sampling", mix_samples(REPLICATE, LATER_STAGE, replicate_fraction))


@register_case("MAX_COPIED_CELL_FRACTION", 0.7, 0.35)
def probe_copied_cells(copied_fraction):
    return has_finding("sampled cells are cells", mix_samples(RELEASED_STAGE, LATER_STAGE, copied_fraction))


@register_case("MAX_GROWTH_FACTOR", 5.5, 3)
def probe_tissue_growth(factor):
    return has_finding("released-size", REPLICATE.replace_coordinates(factor * REPLICATE.coordinates))


@register_case("MAX_SHRINKAGE_FACTOR", 2.6, 2)
def probe_tissue_shrinkage(factor):
    return has_finding("released-size", REPLICATE.replace_coordinates(REPLICATE.coordinates / factor))


@cache
def summarize_gaussian_stage(extents):
    return summarize_stage(RELEASED_STAGE.replace_coordinates(create_rng(1).normal(size=(600, 3)) * extents))


def has_coverage_finding(points, stage_extents=(1, 0.7, 0.4)):
    sample = REPLICATE.replace_coordinates(points)
    return has_finding("released-coverage", sample, lambda: summarize_gaussian_stage(stage_extents))


def make_point_cloud(*extents, cut_face_fraction=0.0):
    points = create_rng(1).normal(size=(600, 3))
    points[make_random_mask(cut_face_fraction), 1] = -2.5
    return points / points.std(axis=0) * extents


@register_case("THIN_AXIS_RATIO", 0.07, 0.035)
def probe_stage_thickness(thickness):
    return has_coverage_finding(make_point_cloud(1, 0.7, 0.25), (1, 0.7, thickness))


@register_case("MAX_ASPECT_CHANGE", 3.6, 2.5)
def probe_elongation(factor):
    return has_coverage_finding(make_point_cloud(factor, 0.7, 0.4))


@register_case("SHORTENED_AXIS_RATIO", 0.8, 1.0)
def probe_shortened_axis(factor):
    return has_coverage_finding(factor * make_point_cloud(2.2, 1, 0.4))


@register_case("MAX_ASPECT_CHANGE_ONE_INDICATOR", 2.2, 1.5)
def probe_flattening(factor):
    return has_coverage_finding(make_point_cloud(1, 0.7, 0.4 / factor))


@register_case("MAX_ASPECT_CHANGE_TWO_INDICATORS", 1.65, 1.3)
def probe_flattening_with_cut_face(factor):
    return has_coverage_finding(make_point_cloud(1, 0.7, 0.4 / factor, cut_face_fraction=0.3))


@register_case("CUT_FACE_DENSITY_RATIO", 0.045, 0.02)
def probe_cut_face(cell_fraction):
    return has_coverage_finding(make_point_cloud(1, 0.7, 0.4 / 1.62, cut_face_fraction=cell_fraction))


@register_case("MIN_SPATIAL_AUTOCORRELATION_RATIO", 0.55, 0.8)
def probe_shuffled_coordinates(unshuffled_fraction):
    shuffled_points = create_rng(1).permutation(REPLICATE.coordinates)
    points = np.where(make_random_mask(unshuffled_fraction)[:, None], REPLICATE.coordinates, shuffled_points)
    return has_finding("released-positions", REPLICATE.replace_coordinates(points))


@cache
def get_scorer():
    contract = make_contract_for_sample(LATER_STAGE, "T1:test")
    return vecheck.Scorer(LATER_STAGE.to_anndata(), RELEASED_STAGE.to_anndata(), contract, subsample=1)


@register_case("MAX_TARGET_CELL_FRACTION", 0.28, 0.13)
def probe_target_leakage(target_fraction):
    prediction = mix_samples(LATER_STAGE, REPLICATE, target_fraction)
    return "population-target-cells" in get_scorer().score(prediction.to_anndata()).codes
