"""`vecheck.Scorer`, which prepares one target and scores many predictions against it.

Validation runs first. The scoring modules are imported inside functions, so a rejected prediction never loads them.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from vecheck.config.resolver import ContractLike, ContractResolver
from vecheck.defaults import DEFAULT_SUBSAMPLE
from vecheck.h5ad.read_options import ReadOptions
from vecheck.pipeline.arguments import (
    AnnDataInput,
    to_input_list,
    to_optional_path,
    validate_challenge_options,
    validate_sampling_options,
)
from vecheck.pipeline.duplicates import compute_content_fingerprint
from vecheck.pipeline.private_findings import (
    REPEAT_CODE,
    add_repeat_finding,
    build_inactive_severity_notes,
    merge_private_findings,
)
from vecheck.pipeline.sources import GroundTruth, validate_ground_truth
from vecheck.pipeline.validate import ValidationResult, revalidate_against_stages, validate_input
from vecheck.plugin_loader import PluginMetricError
from vecheck.schemas import Contract, FileScore, Score, VecheckError
from vecheck.schemas.arguments import validate_arguments
from vecheck.schemas.contract import Labels, Raw
from vecheck.schemas.loader import select_unpublished_anchors
from vecheck.schemas.scoring import Subsample
from vecheck.threads import create_executor, limit_blas_threads

if TYPE_CHECKING:
    from vecheck.api.advice import Advisor
    from vecheck.pipeline.arc import ArcGroundTruth

LOCAL_SCORE_DISCLAIMER = "This is a score on your own target. It is not a forecast of the leaderboard."
_UNUSED_ANCHORS_NOTE = (
    "The contract's own anchors were not used: they belong to the organiser's target, on which `vecheck intake` uses "
    "them. Floors and ceilings were measured on yours."
)

type NamedPrediction = tuple[str | None, Any]  # a name of None selects the default label


class Scorer:
    """Score many predictions against one target, which is prepared once. An instance is thread-safe and picklable.

    Args:
        target: The stage that is predicted, as a path or an AnnData.
        reference: The last observed stage, or the wild type. Predictions are also checked against it. Omit it for
            Arc's challenge, whose target holds the controls.
        contract: As for `check`.
        genes: As for `check`.
        seeds: How many times the target and the reference are sampled. Each result is the mean over the samples.
        subsample: The fraction of their cells in each sample. "auto" samples as many cells as the leaderboard does, or
            all of a smaller stage, and makes a total independent of the prediction's row order.

    Attributes:
        unchanged: The total of the reference's unchanged cells, which a model must beat.
        notes: Notes and warnings about the target and the reference.

    Raises:
        VecheckError: The target or the reference cannot be used, or no seed gives usable anchors.

    Example:
        >>> scorer = vecheck.Scorer("knockout.h5ad", "wild_type.h5ad", "T3:gata4")
        >>> scorer.score(anndata.read_h5ad("good.h5ad")).total > scorer.unchanged
        True
    """

    unchanged: float | None = None
    _reference_name: str | None = None
    _arc_ground_truth: ArcGroundTruth | None = None

    @validate_arguments
    def __init__(
        self,
        target: AnnDataInput,
        reference: AnnDataInput | None = None,
        contract: ContractLike = None,
        genes: AnnDataInput | None = None,
        seeds: int = 1,
        subsample: Subsample = DEFAULT_SUBSAMPLE,
    ) -> None:
        resolved_contract = ContractResolver(contract, genes).resolve_contract().model_copy(deep=True)
        if resolved_contract.challenge:
            from vecheck.pipeline.arc import ArcGroundTruth

            validate_challenge_options(resolved_contract, reference, seeds=seeds, subsample=subsample)
            self._arc_ground_truth = ArcGroundTruth(target, resolved_contract)
            self.contract, self.seeds, self.subsample = resolved_contract, seeds, subsample
            self.notes, self._target_name = self._arc_ground_truth.notes, self._arc_ground_truth.target_name
            return
        ground_truth = validate_ground_truth(target, reference, resolved_contract)
        self._prepare_ground_truth(ground_truth, resolved_contract, seeds, subsample, enable_attribution=True)

    @classmethod
    def _from_ground_truth(
        cls,
        ground_truth: GroundTruth,
        contract: Contract,
        seeds: int,
        subsample: Subsample,
        *,
        enable_attribution: bool,
    ) -> Scorer:
        """Construct a scorer from a target and a reference that are already validated."""
        scorer = cls.__new__(cls)
        scorer._prepare_ground_truth(ground_truth, contract, seeds, subsample, enable_attribution=enable_attribution)
        return scorer

    def _prepare_ground_truth(
        self,
        ground_truth: GroundTruth,
        contract: Contract,
        seeds: int,
        subsample: Subsample,
        *,
        enable_attribution: bool,
    ) -> None:
        """Compute everything that depends only on the target and the reference."""
        from vecheck.pipeline.private_checks import summarize_reference
        from vecheck.pipeline.score import PreparedGroundTruth
        from vecheck.pipeline.target_plot_data import build_target_plot_data

        validate_sampling_options(seeds, subsample)
        self.contract = contract.attach_gene_names(ground_truth.target.gene_names)
        self.seeds = seeds
        self.subsample = subsample
        self._target_name = ground_truth.target.validation_result.report.path
        self._reference_name = ground_truth.reference.validation_result.report.path
        self._reference_origin = ground_truth.reference.validation_result.origin
        with create_executor(1) as executor:
            summary_future = executor.submit(summarize_reference, ground_truth.reference)
            self._ground_truth = PreparedGroundTruth(
                ground_truth,
                contract,
                seeds,
                subsample,
                enable_attribution=enable_attribution,
                leak_detection="fast",
            )
            self._stage_summaries = summary_future.result()
        target_sample = self._ground_truth.target_sample
        self._target_plot_data = (
            build_target_plot_data(target_sample, self._stage_summaries[0]) if self._stage_summaries else None
        )
        self.unchanged = self._ground_truth.unchanged_total
        self.notes = (
            *self._ground_truth.notes,
            *build_inactive_severity_notes(contract, has_target=True, has_stage=bool(self._stage_summaries)),
            *([_UNUSED_ANCHORS_NOTE] if select_unpublished_anchors(contract) else ()),
        )

    @validate_arguments
    def score(
        self,
        prediction: Any,
        why: bool = False,
        *,
        coordinates: Any = None,
        name: str | None = None,
        clip: bool = False,
    ) -> FileScore:
        """Check a prediction and, if it is accepted, score it. No file is written, and the prediction is not changed.

        Args:
            prediction: A path, an AnnData, or a matrix of cells × the panel's genes. A matrix needs no labels,
                and is refused if the contract scores by group.
            why: Also measure which causes lose points, and what their remedies gain. This takes up to 19 more scorings.
            coordinates: The spatial coordinates of a matrix's cells, cells × 3.
            name: The name of the prediction in the result.
            clip: Score a copy whose negative values are zero. The verdict is then that of the copy.

        Returns:
            A `FileScore`. Its `total` is None if the prediction is not accepted, and its findings say why.

        Raises:
            VecheckError: The prediction is none of those types, or `coordinates` is passed with a path.

        Example:
            >>> adata = anndata.read_h5ad("good.h5ad")
            >>> scorer.score(adata.X, coordinates=adata.obsm["spatial_3D"]).total == scorer.score(adata).total
            True
        """
        validation_result = self._validate_prediction(prediction, name, coordinates)
        if clip:
            from vecheck.pipeline.clipping import clip_prediction

            validation_result = clip_prediction(validation_result)
        return self._score_prediction(validation_result, include_attribution=why)

    @validate_arguments
    def compare(self, predictions: Iterable[Any], why: bool = False) -> Score:
        """Score and rank several predictions, and measure which leads are beyond noise.

        Args:
            predictions: Paths or AnnData objects, in a list or in a dictionary by name.
            why: As for `score`.

        Returns:
            A `Score`, as `vecheck.score` returns it.

        Raises:
            VecheckError: A prediction is neither a path nor an AnnData.

        Example:
            >>> [file.rank for file in scorer.compare({"baseline": "unchanged.h5ad", "mine": "good.h5ad"}).files]
            [2, 1]
        """
        return self._compare_predictions(assign_prediction_names(predictions), include_attribution=why)

    def _compare_predictions(self, named_predictions: list[NamedPrediction], *, include_attribution: bool) -> Score:
        from vecheck.scoring.ranking import rank_file_scores

        file_scores = []
        paths_by_fingerprint: dict[str, str] = {}
        for name, prediction in named_predictions:
            validation_result = self._validate_prediction(prediction, name)
            file_score = self._score_prediction(
                validation_result, include_attribution=include_attribution, include_noise=len(named_predictions) > 1
            )
            if REPEAT_CODE in self.contract.severity and file_score.accepted:
                fingerprint = compute_content_fingerprint(validation_result)
                if fingerprint in paths_by_fingerprint:
                    file_score = add_repeat_finding(file_score, self.contract, paths_by_fingerprint[fingerprint])
                paths_by_fingerprint.setdefault(fingerprint, file_score.path)
            file_scores.append(file_score)
        return Score(
            files=tuple(rank_file_scores(file_scores)),
            seeds=self.seeds,
            subsample=self.subsample,
            target=self._target_name,
            reference=self._reference_name,
            gate=self.contract.scoring.gate,
            unchanged=self.unchanged,
            notes=(*self.notes, LOCAL_SCORE_DISCLAIMER),
        )

    def _validate_prediction(self, prediction: Any, name: str | None, coordinates: Any = None) -> ValidationResult:
        """Validate against the contract only. The comparison with the reference runs concurrently with scoring."""
        if isinstance(prediction, ValidationResult):
            return prediction
        path = to_optional_path(prediction)
        if path and coordinates is not None:
            raise VecheckError(
                f"`coordinates` applies only to a matrix, but `prediction` is the file {path}, which stores its own."
            )
        is_matrix = not (path or hasattr(prediction, "obs"))
        if is_matrix and self.contract.group_columns:
            raise VecheckError(
                f"{self.contract.name} scores by group, so `prediction` must be a path or an AnnData whose obs has "
                f"{', '.join(map(repr, self.contract.group_columns))}, got {type(prediction).__name__}."
            )
        contract = _remove_annotation_requirements(self.contract) if is_matrix else self.contract
        return validate_input(prediction, contract, ReadOptions(keep_copy=True), name, coordinates=coordinates)

    def _score_prediction(
        self, validation_result: ValidationResult, *, include_attribution: bool, include_noise: bool = False
    ) -> FileScore:
        """Score an accepted prediction, and add the findings from comparing it with the reference and the target."""
        if self._arc_ground_truth:
            validate_challenge_options(self.contract, why=include_attribution)
            if not validation_result.report.accepted:
                return FileScore.from_report(validation_result.report)
            screen = self._arc_ground_truth.load_prediction(validation_result)
            return self._arc_ground_truth.score_prediction(validation_result, screen)

        from vecheck.pipeline.plugin_scoring import build_metric_failure_report
        from vecheck.pipeline.private_checks import add_target_leak_finding
        from vecheck.pipeline.target_plot_data import add_target_comparison

        public_report = validation_result.report
        if not public_report.accepted:
            private_report = revalidate_against_stages(validation_result, self._stage_summaries).report
            return merge_private_findings(FileScore.from_report(public_report), public_report, private_report)
        with limit_blas_threads(), create_executor(1) as executor:
            comparison_future = executor.submit(revalidate_against_stages, validation_result, self._stage_summaries)
            dataset = self._ground_truth.load_prediction(validation_result)
            leaked_fraction = self._ground_truth.estimate_leaked_fraction(dataset)
            try:
                file_score = self._ground_truth.score_prediction(
                    validation_result, dataset, include_noise=include_noise, include_attribution=include_attribution
                )
            except PluginMetricError as error:
                return FileScore.from_report(build_metric_failure_report(validation_result, error))
        compared_result = add_target_leak_finding(comparison_future.result(), leaked_fraction)
        file_score = add_target_comparison(file_score, compared_result.file_profile, self._target_plot_data)
        file_score = merge_private_findings(file_score, public_report, compared_result.report)
        if not file_score.why:
            return file_score
        score_remedied = partial(self._score_prediction, include_attribution=False)
        return self._advisor.add_advice(file_score, validation_result, dataset.cells, score_remedied)

    @cached_property
    def _advisor(self) -> Advisor:
        from vecheck.api.advice import Advisor

        return Advisor(self._reference_origin, self.contract, self._ground_truth)


def assign_prediction_names(predictions: Any) -> list[NamedPrediction]:
    """Name predictions by their mapping keys, or number the in-memory ones among several. The rest get None."""
    if isinstance(predictions, Mapping):
        return [(str(name), prediction) for name, prediction in predictions.items()]
    inputs = to_input_list(predictions)
    return [
        (None if to_optional_path(prediction) or len(inputs) == 1 else f"prediction {number}", prediction)
        for number, prediction in enumerate(inputs, 1)
    ]


def _remove_annotation_requirements(contract: Contract) -> Contract:
    """Copy `contract` without its requirements on obs and raw counts, which a bare matrix does not have."""
    cells = contract.cells.model_copy(update={"per": None})
    return contract.model_copy(update={"labels": Labels(), "obs": {}, "raw": Raw(), "cells": cells})
