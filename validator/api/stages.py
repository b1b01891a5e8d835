"""Embryonic stages, and the intervals that the challenge's rule 10 closes to external data."""

from collections.abc import Iterable

from vecheck.config.resolver import ContractLike, load_contract
from vecheck.config.tables import has_challenge_panel
from vecheck.schemas import Contract
from vecheck.schemas.arguments import validate_arguments
from vecheck.schemas.stages import StageVerdict, StageVerdicts, parse_stage, parse_time

_OTHER_RULES_NOTE = "A stage outside these intervals still has to meet the rules on genotype, disclosure and licence."
_DERIVED_DATA_NOTE = (
    "Labels, clusters and embeddings that were learnt with cells of an excluded stage are excluded too, even after "
    "those cells are removed (reported, 2026-11-16)."
)
_INHERITED_INTERVALS_NOTE = (
    "This contract has another panel than the challenge's boards, whose intervals concern mouse embryos. "
    "If they do not apply, set excluded_stages = [] under [scoring]."
)
_KNOCKOUT_NOTE = "T3 excludes Gata4 and β-catenin knockouts and their phenocopies, at any stage (reported)."


@validate_arguments
def stage(stages: str | float | Iterable[str | float], contract: ContractLike = None) -> StageVerdicts:
    """Tell whether stages lie in an interval that external data may not come from.

    A stage outside the intervals is not called permitted, because other rules still apply. The `notes` name them.

    Args:
        stages: One or more embryonic days, each like `"E9.75"` or `9.75`. A contract with a custom panel may
            use any unit.
        contract: As for `check`. It gives the intervals.

    Returns:
        `StageVerdicts`, with the board's `intervals` and `notes`. Each of its `stages` says whether it is `excluded`.
        If it is, it also gives the `interval` and that interval's `source`.

    Raises:
        VecheckError: A stage is not an embryonic day, or there is no such contract.

    Example:
        >>> [(verdict.stage, verdict.excluded) for verdict in vecheck.stage(["E9.5", 10.5], "T1:val").stages]
        [('E9.5', False), ('E10.5', True)]
    """
    resolved_contract = load_contract(contract)
    is_challenge_board = has_challenge_panel(resolved_contract)
    days = map(
        parse_stage if is_challenge_board else parse_time,
        [stages] if not isinstance(stages, Iterable) or isinstance(stages, str) else stages,
    )
    return StageVerdicts(
        **resolved_contract.get_identity_fields(),
        intervals=tuple(map(str, resolved_contract.scoring.excluded_stages)),
        stages=tuple(_classify_stage(day, resolved_contract) for day in days),
        notes=_build_notes(resolved_contract, is_challenge_board=is_challenge_board),
    )


def _classify_stage(day: float, contract: Contract) -> StageVerdict:
    """Return the verdict on `day`, with the first excluded interval that contains it."""
    for interval in contract.scoring.excluded_stages:
        if day in interval:
            return StageVerdict(stage=f"E{day}", excluded=True, interval=str(interval), source=interval.source)
    return StageVerdict(stage=f"E{day}", excluded=False)


def _build_notes(contract: Contract, *, is_challenge_board: bool) -> tuple[str, ...]:
    """List the challenge's rules on external data that the intervals do not cover."""
    no_interval_note = f"{contract.name} has no interval of stages."
    if not is_challenge_board:
        if any(interval.source != "own" for interval in contract.scoring.excluded_stages):
            return (_INHERITED_INTERVALS_NOTE, _DERIVED_DATA_NOTE, _OTHER_RULES_NOTE)
        return () if contract.scoring.excluded_stages else (no_interval_note,)
    if contract.scoring.excluded_stages:
        notes = [_DERIVED_DATA_NOTE, _OTHER_RULES_NOTE]
    else:
        notes = [no_interval_note, _OTHER_RULES_NOTE.replace(" outside these intervals", "")]
    if contract.task == "T3":
        notes.insert(1, _KNOCKOUT_NOTE)
    return tuple(notes)
