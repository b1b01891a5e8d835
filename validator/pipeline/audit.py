"""Audit a board: can a prediction that knows nothing gain points, and can the metrics tell good from better?

`audit_board` is the entry point:

1. Prepare the target and the reference as intake does, with the same groups, samples and anchors (`pipeline.score`).
2. Score probes of medium quality, whose noise gives the resolution. Repeat that with larger samples, if there are any.
3. Score the controls, which are built from the reference alone, and compare each with no change.
4. Score ladders from the reference to the half of the target that is not the ground truth.
5. Turn the scores into findings (`scoring.audit_findings`).
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from vecheck.pipeline.audit_scoring import AuditScorer, LadderScores, find_anchor_errors
from vecheck.pipeline.groups import match_ground_truth_groups
from vecheck.pipeline.sources import GroundTruth
from vecheck.schemas import AnchorError, Contract, FileScore
from vecheck.schemas.audit import Audit, AuditFinding, MetricAudit, SamplingOption
from vecheck.schemas.scoring import Subsample
from vecheck.scoring.audit_findings import (
    build_anchor_finding,
    find_ladder_defect,
    iter_control_findings,
    iter_metric_gain_notes,
    select_recommended_option,
    summarize_anchors,
    summarize_control,
)
from vecheck.scoring.controls import CONTROLS
from vecheck.scoring.ladder import LADDER_FRACTIONS, compute_concordance
from vecheck.scoring.resolution import NoiseComponents, estimate_noise_components
from vecheck.scoring.sampling import AUTO_REFERENCE_SAMPLE_SIZE, compute_sample_size, get_auto_target_sample_size

_MIN_MEASURED_SEED_COUNT = 5  # fewer seeds give no useful variance
_OPTION_SEED_COUNTS = (1, 5, 20)


def audit_board(ground_truth: GroundTruth, contract: Contract, seed_count: int, subsample: Subsample) -> Audit:
    """Audit `contract` as it would be scored with `seed_count` seeds and `subsample`.

    Raises:
        AnchorError: The samples have too few cells to evaluate any metric.
    """
    measured_seed_count = max(seed_count, _MIN_MEASURED_SEED_COUNT)
    settings = {**contract.get_identity_fields(), "seeds": seed_count, "subsample": subsample}
    try:
        scorer = AuditScorer(ground_truth, contract, measured_seed_count, subsample)
    except AnchorError as error:
        return Audit.model_validate(settings | _audit_unusable_board(ground_truth, contract, subsample, error))

    probe_scores = scorer.score_probes()
    noise = estimate_noise_components(probe_scores)
    resolution = noise.compute_resolution(seed_count)

    controls = [item for item in CONTROLS if contract.coordinates.required or not item.changes_only_coordinates]
    control_scores = [
        summarize_control(control, score, scorer.unchanged_score, resolution)
        for control, score in zip(controls, scorer.score_controls(controls), strict=True)
    ]
    ladders = scorer.score_ladders()
    metrics, metric_findings = _audit_metrics(scorer, contract, ladders, probe_scores, seed_count)
    findings = [*iter_control_findings(control_scores), *metric_findings]
    fields = {
        "controls": control_scores,
        "unchanged": scorer.unchanged_score.total,
        "metrics": metrics,
        "resolution": resolution,
        "findings": findings,
        "ladder_fractions": LADDER_FRACTIONS,
        "ladder_totals": ladders.totals,
        "prediction_cells": scorer.prediction_cell_count,
        "notes": [*scorer.notes, *iter_metric_gain_notes(control_scores, metrics, findings)],
    }

    del scorer  # releases the samples before larger ones are loaded
    options = _list_sampling_options(noise, seed_count, subsample)
    if larger_subsample := _find_larger_subsample(ground_truth, contract, subsample):
        with suppress(AnchorError):  # a subsample without usable anchors is no option
            probe_scores = AuditScorer(ground_truth, contract, measured_seed_count, larger_subsample).score_probes()
            options += _list_sampling_options(estimate_noise_components(probe_scores), seed_count, larger_subsample)
    advice = {"sampling_options": options, "recommended": select_recommended_option(options, resolution)}
    return Audit.model_validate({**settings, **fields, **advice})


def _audit_metrics(
    scorer: AuditScorer, contract: Contract, ladders: LadderScores, probe_scores: Sequence[FileScore], seed_count: int
) -> tuple[dict[str, MetricAudit], list[AuditFinding]]:
    """Return the measurements of each ranked metric, and a finding for each that cannot order the ladder."""
    metrics = {}
    findings = []
    for name, anchor_samples in scorer.measure_anchors().items():
        metric = contract.scoring.metrics[name]
        metrics[name] = summarize_anchors(metric, anchor_samples)
        if anchor_error := scorer.unchanged_score.unusable_anchors.get(name):
            findings.append(build_anchor_finding(name, anchor_error))
            continue
        if finding := find_ladder_defect(name, metric, anchor_samples, ladders.skills[name]):
            findings.append(finding)
        measurements = {
            "noise": estimate_noise_components(probe_scores, name).compute_deviation(seed_count),
            "ladder": tuple(ladders.skills[name].mean(axis=0).tolist()),
            "concordance": compute_concordance(ladders.skills[name]),
            "orders_ladder": finding is None,
        }
        metrics[name] = metrics[name].model_copy(update=measurements)
    return metrics, findings


def _audit_unusable_board(
    ground_truth: GroundTruth, contract: Contract, subsample: Subsample, error: AnchorError
) -> dict[str, object]:
    """Return the fields of an audit whose board gives no total. Raise `error` if no metric is the cause."""
    anchor_samples, anchor_errors = find_anchor_errors(ground_truth, contract, subsample)
    if not anchor_errors:
        raise error
    return {
        "metrics": {
            name: summarize_anchors(metric, anchor_samples[name]) for name, metric in contract.scoring.metrics.items()
        },
        "findings": [build_anchor_finding(name, reason) for name, reason in anchor_errors.items()],
        "notes": [f"Warning: this board gives no total, so no control and no ladder was scored. {error}"],
    }


def _list_sampling_options(noise: NoiseComponents, seed_count: int, subsample: Subsample) -> list[SamplingOption]:
    return [
        SamplingOption(seeds=count, subsample=subsample, resolution=noise.compute_resolution(count))
        for count in sorted({seed_count, *_OPTION_SEED_COUNTS})
    ]


def _find_larger_subsample(ground_truth: GroundTruth, contract: Contract, subsample: Subsample) -> Subsample | None:
    """Return "auto" if that enlarges the samples, or else a fraction that does. None means that all cells are used."""
    groups = match_ground_truth_groups(ground_truth)
    stages: Sequence[tuple[int, int]] = [
        *((len(rows), get_auto_target_sample_size(contract.genes.count)) for rows in groups.target_rows.values()),
        *((len(rows), AUTO_REFERENCE_SAMPLE_SIZE) for rows in groups.reference_rows.values()),
    ]
    fractions, auto_fractions = (
        np.array([compute_sample_size(count, value, auto_size) / count for count, auto_size in stages])
        for value in (subsample, "auto")
    )
    if fractions.min() == 1:
        return None
    if (auto_fractions >= fractions).all() and (auto_fractions > fractions).any():
        return "auto"
    return min(1.0, math.ceil(10 * max(2 * fractions.min(), fractions.max())) / 10)
