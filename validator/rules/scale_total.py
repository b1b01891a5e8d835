"""The rule on library sizes that no wrong transform explains, and the note on those that a valid model explains."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from vecheck.profiling.normalization.detect import ScaleDiagnosis
from vecheck.profiling.normalization.matcher import ScaleMatch
from vecheck.profiling.normalization.model_output import estimate_depth_factor
from vecheck.profiling.normalization.scales import LINEAR_OR_RESCALED_LOG_SCALE, LOG1P_SCALE
from vecheck.profiling.profile import FileProfile
from vecheck.rules.registry import Violation, require_value
from vecheck.rules.scale import (
    DENSE_X_SCRIPT,
    IDENTIFIED_SCALE_CODES,
    build_normalization_script,
    describe_median_total,
    get_wrong_scale_severity,
    iter_scale_violations,
    register_scale_rule,
    require_diagnosis,
    suggest_alternative_matrices,
)
from vecheck.schemas import Contract
from vecheck.schemas.text import format_cell_total, format_count

_WRONG_TOTAL_REMEDY = "First keep only the panel's genes. Then normalise each cell to the expected library size:"
_LOW_TOTAL_CAUSES = (
    "normalising before a cut to the panel, genes set to zero, another transform, a scaling of each gene, "
    "or averaging a few cells in log space, which is no mistake"
)
_HIGH_TOTAL_CAUSES = (
    "values that were never logged, another base or transform, "
    "normalising to another library size, a scaling of each gene, or a shift in log space"
)
_SAMPLING_SCRIPT = """{dense_x_script}
means = {depth_factor:.3g} * np.expm1(x)
counts = np.random.default_rng(0).poisson(means)
adata.X = np.log1p({target_sum:g} * counts / counts.sum(axis=1, keepdims=True).clip(1)).astype(np.float32)"""


@register_scale_rule(
    "scale-total",
    _WRONG_TOTAL_REMEDY,
    suppressed_by=(*IDENTIFIED_SCALE_CODES, "released-genes-silent"),
    fix="renormalise",
)
def check_normalization_total(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """The cells were normalised to another library size, or the median is under half or over twice the expected one.

    The portal accepts the file, but every value is too low or too high. Averages of log values have low library sizes
    by their nature, and are not reported.
    """
    diagnosis = require_diagnosis(profile)
    scales = {scale_match.scale for scale_match in diagnosis.scale_matches}
    if diagnosis.is_total_out_of_range and diagnosis.model_output == "log-shift":
        violation = _build_log_shift_violation(diagnosis, contract)
    elif diagnosis.model_output == "expected-counts":
        violation = _build_expected_counts_violation(diagnosis, profile, contract)
    elif LOG1P_SCALE in scales:
        yield from iter_scale_violations("scale-total", _WRONG_TOTAL_REMEDY, profile, contract)
        return
    elif LINEAR_OR_RESCALED_LOG_SCALE in scales:
        violation = _build_ambiguous_sum_violation(diagnosis, contract)
    elif diagnosis.is_total_out_of_range:
        violation = _build_unexplained_violation(diagnosis, profile, contract)
    else:
        return
    violation = replace(violation, count=diagnosis.nonempty_cell_count, can_fix=False)
    yield suggest_alternative_matrices(violation, profile, "log-normalised values")


def _build_unexplained_violation(diagnosis: ScaleDiagnosis, profile: FileProfile, contract: Contract) -> Violation:
    causes = _LOW_TOTAL_CAUSES if diagnosis.median_total < contract.expression.target_sum else _HIGH_TOTAL_CAUSES
    message = (
        f"If X is read as natural log1p, {describe_median_total(diagnosis, contract)}. "
        f"This was measured on {format_count(diagnosis.nonempty_cell_count, 'cell')}. "
        f"The largest value is {require_value(profile.x.scan, 'X').max_value:.3g}."
    )
    remedy = (
        f"The values do not show why. Possible causes are {causes}. "
        "Look for these in your pipeline first: normalising again corrects a library size, but not a transform."
    )
    return Violation("/X", message, remedy)


def _build_ambiguous_sum_violation(diagnosis: ScaleDiagnosis, contract: Contract) -> Violation:
    target_sum = format_cell_total(contract.expression.target_sum)
    message = (
        f"As they stand, the values of each cell sum to {format_cell_total(diagnosis.scale_matches[0].median_total)}. "
        f"They should sum to {target_sum} once the log is undone."
    )
    remedy = (
        "The values do not show whether they were logs before they were normalised. "
        f"If they were, remove that normalisation. Otherwise, scale each cell to {target_sum} and take log1p."
    )
    return Violation("/X", message, remedy, severity=get_wrong_scale_severity(contract))


def _build_log_shift_violation(diagnosis: ScaleDiagnosis, contract: Contract) -> Violation:
    cause = "X is natural log1p of scaled counts with a shift added to each gene"
    remedy = "A shift in log space raises the library sizes. Normalise each cell again after the shift:"
    all_cells = ScaleMatch(LOG1P_SCALE, np.arange(diagnosis.nonempty_cell_count), "one-total")
    script = build_normalization_script([all_cells], contract.expression.target_sum, all_cells=True)
    return Violation("/X", f"{cause}: {describe_median_total(diagnosis, contract)}.", remedy, script=script)


def _build_expected_counts_violation(diagnosis: ScaleDiagnosis, profile: FileProfile, contract: Contract) -> Violation:
    """Advise sampling. Draws at a wrong depth lose points, so the script needs a released stage."""
    message = f"X is probably log1p of a count model's expected counts: {describe_median_total(diagnosis, contract)}."
    remedy = (
        "Do not just scale smooth values up, which usually loses points. "
        "Draw counts from them, as many as a measured cell has, and log-normalise those"
    )
    severity = get_wrong_scale_severity(contract) if diagnosis.scale_matches else "warning"
    # This finding is public, so it may use only a stage that the user named, and never the reference of a score.
    if not (profile.stages.paths and profile.stages.comparisons):
        remedy += ". `vecheck check --against STAGE` gives the lines for that."
        return Violation("/X", message, remedy, severity=severity)
    detected_gene_count = float(profile.stages.comparisons[-1].stage.detection_rates.sum())
    depth_factor = estimate_depth_factor(require_value(profile.x.scan, "X").sanitized_sample, detected_gene_count)
    script = _SAMPLING_SCRIPT.format(
        dense_x_script=DENSE_X_SCRIPT, depth_factor=depth_factor, target_sum=contract.expression.target_sum
    )
    return Violation("/X", message, f"{remedy}:", script=script, severity=severity)


def list_scale_notes(profile: FileProfile, contract: Contract) -> tuple[str, ...]:
    """Return a note with the median total if it is low and no rule reports it, because a valid model explains it."""
    diagnosis = profile.x.scale_diagnosis
    if not (diagnosis and diagnosis.model_output and diagnosis.has_expected_scale):
        return ()
    return (
        f"The median cell has a library size of {format_cell_total(diagnosis.median_total)}, against "
        f"{format_cell_total(contract.expression.target_sum)} in measured cells. That is normal after averaging or "
        "shifting log values. If X is log1p of expected counts instead, draw as many counts as a measured cell has, "
        "and log-normalise those.",
    )
