"""Rules on the normalization of X. The portal accepts any scale, and scores the values without conversion."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from vecheck.arrays import IndexArray
from vecheck.defaults import RepairStepName
from vecheck.profiling.normalization.detect import ScaleDiagnosis
from vecheck.profiling.normalization.matcher import ScaleMatch
from vecheck.profiling.normalization.scales import LOG1P_SCALE, RESCALED_LOG_SCALE
from vecheck.profiling.profile import FileProfile
from vecheck.rules.messages import format_cell, list_alternative_matrices
from vecheck.rules.registry import RuleCheck, RuleSkippedError, Violation, register_rule, require_value, take_examples
from vecheck.schemas import Contract, Severity
from vecheck.schemas.text import format_cell_total, format_count, format_examples, quote_value

_GENE_SCALE_CODES = ("scale-centred", "scale-binary", "scale-unit-variance")
_CELL_SCALE_CODES = (
    "scale-counts",
    "scale-unlogged",
    "scale-log-base",
    "scale-double-log",
    "scale-rescaled-log",
    "scale-square-root",
    "scale-unnormalised",
)
IDENTIFIED_SCALE_CODES = (*_GENE_SCALE_CODES, "scale-mixed", *_CELL_SCALE_CODES)
SCALE_CODES = (*IDENTIFIED_SCALE_CODES, "scale-total")
# `adata.to_df()` builds a sparse column for each gene, which takes many seconds on a whole transcriptome.
DENSE_X_SCRIPT = 'x = np.array(adata.X.toarray() if hasattr(adata.X, "toarray") else adata.X, np.float64)'
_WRONG_SCALE_REASON = (
    "The portal accepts the file, and compares these values with log-normalised ones. That wastes an attempt."
)
_PIPELINE_REMEDY = "Find the step of your pipeline that does this, and correct it there."
_MIXED_SCALE_REMEDY = "Bring each part to the same scale before you join them:"
_RESCALED_LOG_REMEDY = (
    "Remove the normalisation that follows the log, such as a second sc.pp.normalize_total. Do not take another log."
)
_MAX_SCRIPT_ROW_RANGES = 30


def register_scale_rule(
    code: str,
    remedy: str,
    *,
    suppressed_by: tuple[str, ...] = (),
    fix: RepairStepName | None = None,
    docstring: str = "",
) -> Callable[[RuleCheck], RuleCheck]:
    """Register a warning that applies to contracts that expect log1p values."""
    return register_rule(
        code,
        severity="warning",
        remedy=remedy,
        fix=fix,
        suppressed_by=("genes-transposed", *suppressed_by),
        is_applicable=lambda contract: contract.expression.values == "log1p",
        scope="scale",
        portal_behavior="same" if code == "scale-centred" else "warning",
        docstring=docstring,
    )


def get_wrong_scale_severity(contract: Contract) -> Severity:
    """Return "error" if `contract` enforces its scale, and otherwise "warning"."""
    return "error" if contract.expression.enforce else "warning"


def require_diagnosis(profile: FileProfile) -> ScaleDiagnosis:
    """Return the scale diagnosis of X, or skip the rule if there is none."""
    require_value(profile.x.scan, "X")
    if profile.x.scale_diagnosis is None:
        raise RuleSkippedError("too few values of X are finite and positive")
    return profile.x.scale_diagnosis


def describe_median_total(diagnosis: ScaleDiagnosis, contract: Contract) -> str:
    """Format a clause with the actual and the expected library size."""
    actual_total = format_cell_total(diagnosis.median_total)
    expected_total = format_cell_total(contract.expression.target_sum)
    return f"the median cell has a library size of {actual_total}, and should have {expected_total}"


def suggest_alternative_matrices(violation: Violation, profile: FileProfile, expected_content: str) -> Violation:
    """Point the remedy to the file's other matrices. If one is the prediction, X needs replacing, not converting."""
    if profile.layers.correctly_scaled:
        layer_name = profile.layers.correctly_scaled[0]
        remedy = (
            f"Only X is scored, and layers[{quote_value(layer_name)}] holds {expected_content}. "
            "If that layer is your prediction:"
        )
        return replace(violation, remedy=remedy, script=f"adata.X = adata.layers[{layer_name!r}]", can_fix=False)
    if matrices := list_alternative_matrices(profile):
        note = f"Only X is scored. The values that you meant may be in {format_examples(matrices, len(matrices))}."
        return replace(violation, remedy=f"{note}\n{violation.remedy}")
    return violation


def build_normalization_script(scale_matches: Sequence[ScaleMatch], target_sum: float, *, all_cells: bool) -> str:
    """Build a script that inverts each matched scale and log-normalizes its cells to `target_sum`.

    Returns:
        An empty string if the cells of a match form too many row ranges to list.
    """
    lines = [DENSE_X_SCRIPT]
    for scale_match in scale_matches:
        rows = ":" if all_cells else _format_row_ranges(scale_match.cell_indices)
        if rows is None:
            return ""
        lines += [
            f"linear = {scale_match.scale.inverse_script.format(f'x[{rows}]')}",
            f"x[{rows}] = np.log1p({target_sum:g} * linear / linear.sum(axis=1, keepdims=True).clip(1e-30))",
        ]
    return "\n".join([*lines, "adata.X = x.astype(np.float32)", 'adata.uns["log1p"] = {}'])


def _format_row_ranges(rows: IndexArray) -> str | None:
    """Format sorted indices as an `np.r_` expression, or return None above `_MAX_SCRIPT_ROW_RANGES` ranges."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1)[:_MAX_SCRIPT_ROW_RANGES] + 1)
    if len(runs) > _MAX_SCRIPT_ROW_RANGES:
        return None
    return f"np.r_[{', '.join(f'{run[0]}:{run[-1] + 1}' if len(run) > 1 else str(run[0]) for run in runs)}]"


def _describe_cells(rows: IndexArray, profile: FileProfile, diagnosis: ScaleDiagnosis) -> str:
    nonempty_cells = format_count(diagnosis.nonempty_cell_count, "cell")
    if len(rows) == diagnosis.nonempty_cell_count:
        return f"all {nonempty_cells}"
    examples = format_examples((format_cell(profile, row) for row in rows[:3]), len(rows))
    return f"{len(rows):,} of {nonempty_cells} ({examples})"


def _describe_scale_match(scale_match: ScaleMatch, profile: FileProfile, diagnosis: ScaleDiagnosis) -> str:
    scale = scale_match.scale
    inverse_clause = "When the log is undone" if scale is LOG1P_SCALE else "When that is undone"
    condition = "As they stand" if scale.inverse_script == "{0}" else inverse_clause
    observation = {
        "whole-numbers": "the values are whole numbers",
        "near-whole-numbers": "the values lie at or near whole numbers",
        "one-total": f"the values of each cell sum to {format_cell_total(scale_match.median_total)}",
        "near-one-total": f"the values of each cell sum to about {format_cell_total(scale_match.median_total)}",
        "ratios-of-logs": "a cell's smallest values have the ratios of logs that were normalised a second time",
        "even-values": "a cell's values are as even as logs are",
        "multiples": "the values of a cell are whole multiples of its smallest",
    }[scale_match.evidence_kind]
    scale_name = scale.description if scale_match.is_exact else f"probably {scale.description}"
    cells = _describe_cells(scale_match.cell_indices, profile, diagnosis)
    return f"X is {scale_name} in {cells}. {condition}, {observation}."


def _build_scale_violation(message: str, remedy: str, profile: FileProfile, contract: Contract) -> Violation:
    """Report the cells of all scale matches. `remedy` applies only if the diagnosis is invertible."""
    diagnosis = require_diagnosis(profile)
    rows = np.sort(np.concatenate([scale_match.cell_indices for scale_match in diagnosis.scale_matches]))
    script = ""
    if diagnosis.is_invertible:
        target_sum = contract.expression.target_sum
        script = build_normalization_script(diagnosis.scale_matches, target_sum, all_cells=not diagnosis.is_mixed)
    elif all(scale_match.is_exact for scale_match in diagnosis.scale_matches):
        remedy = f"vecheck cannot prove what the right values are, so it will not change them. {_PIPELINE_REMEDY}"
    else:
        remedy = f"The values do not prove this, so vecheck will not change them. {_PIPELINE_REMEDY}"
    violation = Violation(
        "/X",
        message,
        remedy=remedy if script else remedy.replace(":", "."),
        script=script,
        severity=get_wrong_scale_severity(contract),
        count=len(rows),
        examples=take_examples(map(profile.obs.get_name, rows)),
        can_fix=diagnosis.is_invertible and require_value(profile.x.scan, "X").is_finite_nonnegative,
    )
    return suggest_alternative_matrices(violation, profile, "log-normalised values")


@register_scale_rule("scale-centred", "Submit the values from before sc.pp.scale or Seurat's ScaleData.")
def check_centered_scale(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """X holds z-scores, so about as much of it lies below zero as above. Seurat exports these if it has them.

    Every gene has lost its mean, and the metrics compare means. The scorer also refuses negative values.
    """
    scan = require_value(profile.x.scan, "X")
    if not scan.is_centered:
        return
    negative_fraction = scan.negative.count / scan.size
    violation = Violation(
        "/X",
        f"X is centred, as z-scores are: {negative_fraction:.0%} of its values are negative, and its mean is near 0.",
        remedy="Submit the values from before scaling.",
        script="adata = adata.raw.to_adata()" if profile.storage.has_raw_attribute else "",
        severity=get_wrong_scale_severity(contract),
    )
    yield suggest_alternative_matrices(violation, profile, "log-normalised values")


@register_scale_rule(
    "scale-binary", "These values no longer hold the amounts. Go back to the counts, and log-normalise those."
)
def check_binary_scale(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """X holds only 0 and 1.

    The portal accepts it, but it says only whether each gene is on, and the metrics compare amounts.
    """
    if profile.x.scale_diagnosis and profile.x.scale_diagnosis.is_binary:
        yield Violation("/X", "X holds nothing but 0 and 1.", severity=get_wrong_scale_severity(contract))


@register_scale_rule(
    "scale-unit-variance", "Submit the values from before sc.pp.scale. They cannot be recovered from these."
)
def check_unit_variance_scale(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """Each gene was divided by its standard deviation, as `sc.pp.scale(zero_center=False)` does.

    Rare genes become large and common ones small. In one trial, this took a prediction from 98 points to 52.
    """
    diagnosis = profile.x.scale_diagnosis
    if diagnosis and diagnosis.gene_std_quartiles:
        lower_quartile, upper_quartile = diagnosis.gene_std_quartiles
        message = (
            "Each gene was probably divided by its standard deviation. The common genes have a deviation of about 1. "
            f"For half of them, it lies between {lower_quartile:.2f} and {upper_quartile:.2f}."
        )
        yield Violation("/X", message, severity=get_wrong_scale_severity(contract))


@register_scale_rule("scale-mixed", _MIXED_SCALE_REMEDY, suppressed_by=_GENE_SCALE_CODES, fix="renormalise")
def check_mixed_scales(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """Some cells are on one scale and some on another, as after joining a logged and a raw AnnData.

    The portal accepts it. The wrong cells then move every gene's mean, and look like a cell type that does not exist.
    """
    diagnosis = require_diagnosis(profile)
    if not diagnosis.is_mixed:
        return
    message = _describe_mixed_scales(profile, diagnosis, contract.expression.target_sum)
    outlier_rows = diagnosis.outlier_cell_indices
    if diagnosis.scale_matches:
        yield _build_scale_violation(message, _MIXED_SCALE_REMEDY, profile, contract)
    elif outlier_rows is not None:
        remedy = (
            "See where those cells come from, and how they were normalised. "
            "If a shift in log space raised their highest genes, normalise each cell again after it."
        )
        examples = take_examples(map(profile.obs.get_name, outlier_rows))
        yield Violation("/X", message, remedy, count=len(outlier_rows), examples=examples, can_fix=False)


def _describe_mixed_scales(profile: FileProfile, diagnosis: ScaleDiagnosis, target_sum: float) -> str:
    descriptions = [_describe_scale_match(scale_match, profile, diagnosis) for scale_match in diagnosis.scale_matches]
    if diagnosis.outlier_cell_indices is not None:
        descriptions.append(_describe_outliers(diagnosis.outlier_cell_indices, profile, diagnosis))
    if not diagnosis.scale_matches:
        return f"{descriptions[0]} Each cell should have a library size of {format_cell_total(target_sum)}."
    qualifier = "" if any(scale_match.is_exact for scale_match in diagnosis.scale_matches) else "probably "
    return (
        f"The cells are {qualifier}not on one scale. {' '.join(descriptions)} "
        f"Each cell should have a library size of {format_cell_total(target_sum)}."
    )


def _describe_outliers(rows: IndexArray, profile: FileProfile, diagnosis: ScaleDiagnosis) -> str:
    sorted_totals = np.sort(require_value(profile.x.scan, "X").cell_totals[rows])
    median_total = format_cell_total(float(sorted_totals[len(rows) // 2]))
    cells = _describe_cells(rows, profile, diagnosis)
    return f"In {cells}, the library size is far from that of the rest. Their median library size is {median_total}."


def iter_scale_violations(code: str, remedy: str, profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """Yield a violation if some cells match a scale that the rule `code` reports."""
    diagnosis = require_diagnosis(profile)
    scale_match = next((match for match in diagnosis.scale_matches if match.scale.rule_code == code), None)
    if scale_match is None:
        return
    total_clause = describe_median_total(diagnosis, contract)
    if scale_match.scale is LOG1P_SCALE and scale_match.evidence_kind == "multiples":
        message = (
            f"X is natural log1p of scaled counts, but {total_clause}. Possible causes are size factors, "
            "normalising before a cut to the panel, and genes that were set to zero afterwards."
        )
        yield replace(_build_scale_violation(message, remedy, profile, contract), severity="warning")
        return
    message = _describe_scale_match(scale_match, profile, diagnosis)
    if scale_match.scale is LOG1P_SCALE:
        message += f" They should sum to {format_cell_total(contract.expression.target_sum)}."
    elif scale_match.evidence_kind != "ratios-of-logs":
        message += f" If X is read as natural log1p, {total_clause}."
    yield _build_scale_violation(message, remedy, profile, contract)


def _register_cell_scale_rule(code: str, explanation: str, remedy: str) -> None:
    @register_scale_rule(
        code,
        remedy,
        suppressed_by=(*_GENE_SCALE_CODES, "scale-mixed"),
        fix="renormalise",
        docstring=f"{explanation}\n\n{_WRONG_SCALE_REASON}",
    )
    def check_cell_scale(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
        return iter_scale_violations(code, remedy, profile, contract)


_register_cell_scale_rule("scale-counts", "X holds raw counts.", "Normalise the counts, and take their log:")
_register_cell_scale_rule("scale-unlogged", "X is normalised, but not logged.", "Take the log:")
_register_cell_scale_rule(
    "scale-log-base", "X is in log base 2 or 10, as R tools often leave it.", "Use the natural log:"
)
_register_cell_scale_rule(
    "scale-double-log", "log1p was applied twice.", "Remove the second log1p from your code, or undo it like this:"
)
_register_cell_scale_rule(
    "scale-square-root", "X holds square roots, as MAGIC often gives.", "Use the log in place of the root:"
)
_register_cell_scale_rule(
    "scale-unnormalised", "X is the log of raw counts.", "Normalise the counts before you take the log:"
)


@register_scale_rule(
    "scale-rescaled-log",
    _RESCALED_LOG_REMEDY,
    suppressed_by=_GENE_SCALE_CODES,
)
def check_rescaled_logs(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """X was log-normalised, and then each cell was scaled to a library size again.

    The portal accepts the file, but every value is far too high. Another log would hide the mistake and not undo it.
    """
    diagnosis = require_diagnosis(profile)
    for match in diagnosis.scale_matches:
        if match.scale is RESCALED_LOG_SCALE:
            message = _describe_scale_match(match, profile, diagnosis)
            message += f" The values of each cell sum to {format_cell_total(match.median_total)}."
            severity = get_wrong_scale_severity(contract)
            violation = Violation("/X", message, _RESCALED_LOG_REMEDY, severity=severity, count=len(match.cell_indices))
            yield suggest_alternative_matrices(violation, profile, "log-normalised values")
