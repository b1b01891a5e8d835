"""Scoring in one call: `vecheck.score`."""

from collections.abc import Mapping, Sequence

from vecheck.api.scorer import NamedPrediction, Scorer, assign_prediction_names
from vecheck.config.resolver import ContractLike, ContractResolver
from vecheck.defaults import DEFAULT_SUBSAMPLE
from vecheck.h5ad.read_options import ReadOptions
from vecheck.pipeline.arguments import (
    AnnDataInput,
    to_optional_path,
    validate_challenge_options,
    validate_sampling_options,
)
from vecheck.pipeline.sources import validate_ground_truth
from vecheck.pipeline.validate import validate_input
from vecheck.schemas import Contract, FileScore, Score, VecheckError
from vecheck.schemas.arguments import validate_arguments
from vecheck.schemas.scoring import Subsample


@validate_arguments
def score(
    files: AnnDataInput | Sequence[AnnDataInput] | Mapping[str, AnnDataInput],
    target: AnnDataInput,
    reference: AnnDataInput | None = None,
    contract: ContractLike = None,
    genes: AnnDataInput | None = None,
    *,
    seeds: int = 1,
    subsample: Subsample = DEFAULT_SUBSAMPLE,
    why: bool = False,
) -> Score:
    """Score predictions on your own target, by the leaderboard's protocol, and rank them.

    Args:
        files: One or more predictions, as paths or AnnData objects, in a list or in a dictionary by name.
        target: As for `Scorer`.
        reference: As for `Scorer`.
        contract: As for `check`.
        genes: As for `check`.
        seeds: As for `Scorer`.
        subsample: As for `Scorer`.
        why: Also measure which causes lose points.

    Returns:
        A `Score`, whose `files` are in input order. One that is not accepted has its findings and no total.

    Raises:
        VecheckError: The target or the reference cannot be used, or no seed gives usable anchors.

    Example:
        >>> result = vecheck.score(["good.h5ad", "unchanged.h5ad"], "knockout.h5ad", "wild_type.h5ad", "T3:gata4")
        >>> [file.rank for file in result.files]
        [1, 2]
    """
    named_predictions = assign_prediction_names(files)
    validate_sampling_options(seeds, subsample)
    if not named_predictions:
        raise VecheckError("`files` is empty. Pass at least one prediction to score.")
    resolved_contract = _resolve_common_contract(ContractResolver(contract, genes), named_predictions)
    validate_challenge_options(resolved_contract, reference, seeds=seeds, subsample=subsample, why=why)
    rejected_scores = []
    for index, (name, prediction) in enumerate(named_predictions):
        validation_result = validate_input(prediction, resolved_contract, ReadOptions(keep_copy=True), name)
        if validation_result.report.accepted:
            if resolved_contract.challenge:
                scorer = Scorer(target, None, resolved_contract)
            else:
                gene_names = validation_result.file_profile.var.names
                ground_truth = validate_ground_truth(target, reference, resolved_contract, gene_names)
                scorer = Scorer._from_ground_truth(
                    ground_truth, resolved_contract, seeds, subsample, enable_attribution=why
                )
            named_predictions[index] = (name, validation_result)  # avoids a second validation
            return scorer._compare_predictions(named_predictions, include_attribution=why)
        rejected_scores.append(FileScore.from_report(validation_result.report))
    return Score(files=tuple(rejected_scores), seeds=seeds, subsample=subsample)


def _resolve_common_contract(resolver: ContractResolver, named_predictions: list[NamedPrediction]) -> Contract:
    """Resolve the contract of each prediction, and require that all are equal."""
    first_contract, *other_contracts = (
        resolver.resolve_contract(to_optional_path(prediction)) for _, prediction in named_predictions
    )
    for other_contract in other_contracts:
        if other_contract != first_contract:
            raise VecheckError(
                f"The files are configured for different contracts, {first_contract.name} and {other_contract.name}. "
                "Score one board at a time, or pass `contract`."
            )
    return first_contract
