"""The test of a board before its launch: `vecheck.audit_contract`."""

from vecheck.config.resolver import ContractLike, ContractResolver
from vecheck.defaults import DEFAULT_AUDIT_SEED_COUNT, DEFAULT_SUBSAMPLE
from vecheck.pipeline.arguments import AnnDataInput, validate_sampling_options
from vecheck.pipeline.audit import audit_board
from vecheck.pipeline.sources import validate_ground_truth
from vecheck.schemas import VecheckError
from vecheck.schemas.arguments import validate_arguments
from vecheck.schemas.audit import Audit
from vecheck.schemas.scoring import Subsample
from vecheck.submissions.settings import get_custom_anchors
from vecheck.threads import limit_blas_threads


@validate_arguments
def audit_contract(
    target: AnnDataInput,
    reference: AnnDataInput | None = None,
    contract: ContractLike = None,
    genes: AnnDataInput | None = None,
    *,
    seeds: int = DEFAULT_AUDIT_SEED_COUNT,
    subsample: Subsample = DEFAULT_SUBSAMPLE,
) -> Audit:
    """Test whether a board can be gamed, whether its metrics order predictions, and which gaps it can resolve.

    Args:
        target: The hidden stage, as a path or an AnnData.
        reference: The last observed stage, or the wild type. The controls are made from it alone.
        contract: As for `check`.
        genes: As for `check`.
        seeds: The number of seeds with which the board will be scored. The audit itself uses at least 5.
        subsample: As for `Scorer`.

    Returns:
        An `Audit`. Each of its `findings` names a metric that a control exploits, or that cannot order the ladder.

    Raises:
        VecheckError: The target or the reference cannot be used, the contract ranks no metric or has the protocol of
            Arc's challenge, or a plug-in's metric raised an exception.

    Example:
        >>> from vecheck.fixtures import Embryo
        >>> embryo = Embryo.for_board("T3:gata4")
        >>> audit = vecheck.audit_contract(embryo.sample(120, knockout=1), embryo.sample(60), "T3:gata4")
        >>> audit.controls[0].name, audit.unchanged, audit.metrics["de_direction"].orders_ladder
        ('no-change', 50.0, True)
    """
    validate_sampling_options(seeds, subsample)
    resolved_contract = ContractResolver(contract, genes).resolve_contract()
    if resolved_contract.challenge:
        raise VecheckError(
            f"{resolved_contract.name} cannot be audited. It is scored by Arc's protocol, which has no reference "
            "stage, seeds or subsample. Pass a contract that ranks metrics under [scoring.metrics]."
        )
    resolved_contract.get_ranked_metric_names()  # raises if there are none
    get_custom_anchors(resolved_contract)  # raises if intake would refuse them
    ground_truth = validate_ground_truth(target, reference, resolved_contract)
    with limit_blas_threads():
        return audit_board(ground_truth, resolved_contract, seeds, subsample)
