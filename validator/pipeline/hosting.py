"""The ground truth of a hosted board, behind one interface for every scoring protocol."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from vecheck.pipeline.arguments import validate_challenge_options
from vecheck.pipeline.score import PreparedGroundTruth
from vecheck.pipeline.sources import ValidatedSource, validate_ground_truth
from vecheck.pipeline.validate import ValidationResult
from vecheck.schemas import Contract, FileScore
from vecheck.schemas.scoring import Anchors, Subsample


class GroundTruthScorer[PredictionT](Protocol):
    """A prepared target. `PreparedGroundTruth` documents the members."""

    @property
    def notes(self) -> Sequence[str]:
        """Notes about the ground truth, for the organiser only."""

    @property
    def unchanged_total(self) -> float | None:
        """The total of the reference's own cells, or None if the protocol has no reference."""

    def load_prediction(self, validation_result: ValidationResult) -> PredictionT:
        """Open an accepted prediction."""

    def score_prediction(
        self, validation_result: ValidationResult, prediction: PredictionT, *, include_noise: bool = False
    ) -> FileScore:
        """Score the result of `load_prediction`."""

    def estimate_leaked_fraction(self, prediction: PredictionT) -> float | None:
        """Estimate the fraction of the cells that are target cells, or return None if that is not measured."""


class HostedGroundTruth(NamedTuple):
    """The scorer of a board, its gene names, and its reference if the protocol has one."""

    scorer: GroundTruthScorer[Any]
    gene_names: Sequence[str]
    reference: ValidatedSource | None


def prepare_hosted_ground_truth(
    target_path: Path,
    reference_path: Path | None,
    contract: Contract,
    seed_count: int,
    subsample: Subsample,
    *,
    anchors: Mapping[str, Anchors],
    leak_detection: Literal["fast", "precise"] | None = None,
) -> HostedGroundTruth:
    """Validate the stages, and compute all that is independent of a prediction, by the protocol of `contract`."""
    validate_challenge_options(contract, reference_path, seeds=seed_count, subsample=subsample)
    if contract.challenge:
        from vecheck.pipeline.arc import ArcGroundTruth

        arc_ground_truth = ArcGroundTruth(target_path, contract)
        return HostedGroundTruth(arc_ground_truth, arc_ground_truth.gene_names, None)
    sources = validate_ground_truth(target_path, reference_path, contract)
    scorer = PreparedGroundTruth(
        sources,
        contract,
        seed_count,
        subsample,
        enable_attribution=False,
        anchors=anchors,
        leak_detection=leak_detection,
    )
    return HostedGroundTruth(scorer, sources.target.gene_names, sources.reference)
