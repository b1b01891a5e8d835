"""Aggregation of raw metrics and board totals: `vecheck.skill` and `vecheck.standing`."""

from collections.abc import Iterable, Mapping
from numbers import Real

from vecheck.config.resolver import ContractLike, load_contract
from vecheck.schemas import Contract, Skill, Standing, VecheckError, built_in_contracts
from vecheck.schemas.arguments import validate_arguments
from vecheck.schemas.text import quote_value
from vecheck.scoring.skills import MetricValues, compute_skill_table


@validate_arguments
def skill(
    values: MetricValues,
    contract: ContractLike = None,
    *,
    floor: MetricValues | None = None,
    ceiling: MetricValues | None = None,
) -> Skill:
    """Convert the raw values of a board's metrics to skills, points and a total.

    Args:
        values: The raw value of each metric that the contract ranks. NaN or None has skill 0, and keeps its weight.
        contract: As for `check`. It gives the weights, and the published anchors if it has any.
        floor: For some or all metrics, the value that has skill 1/2. It replaces the published one.
        ceiling: For some or all metrics, the value that has skill 1. It replaces the published one.

    Returns:
        A `Skill`, with the `total` from 0 to 100 and a row in `metrics` for each metric.

    Raises:
        AnchorError: A floor and a ceiling are not finite, are equal, or are in the wrong order.
        VecheckError: A ranked metric lacks a value or an anchor, or a metric that is passed is not ranked.

    Example:
        >>> values = {"de_score": 0.8464, "de_direction": 0, "mmd_u": 0.08359, "variogram": None}
        >>> vecheck.skill(values, "T1:val").total
        52.5
    """
    resolved_contract = load_contract(contract)
    published_anchors = resolved_contract.scoring.anchors
    floors = {**{name: anchors.floor for name, anchors in published_anchors.items()}, **(floor or {})}
    ceilings = {**{name: anchors.ceiling for name, anchors in published_anchors.items()}, **(ceiling or {})}
    return compute_skill_table(values, floors, ceilings, resolved_contract)


@validate_arguments
def standing(totals: Mapping[str, float], boards: Iterable[ContractLike] | None = None) -> Standing:
    """Add up the totals of boards to a score for each task, and an overall score.

    Args:
        totals: The total on each board, by the board's name or the path of its contract.
        boards: All the boards of the competition. By default these are the portal's boards of the same phase or, if
            `totals` names a custom contract, the boards in `totals`.

    Returns:
        A `Standing`. Each of its `tasks` is the mean of that task's boards, where a board with no total counts 0.
        `overall` is the sum of the tasks.

    Raises:
        VecheckError: A total is not a number from 0 to 100, a board is unknown or repeated, or the totals mix the
            validation and test phases.

    Example:
        >>> result = vecheck.standing({"T1:val": 60, "T2:heart:val_interp": 75, "T2:heart:val_extrap": 45})
        >>> result.tasks, result.overall
        ({'T1': 60.0, 'T2': 40.0, 'T3': 0.0}, 100.0)
    """
    all_boards = None if boards is None else _load_boards(boards)
    scored_boards = [(all_boards or {}).get(name) or load_contract(name) for name in totals]
    totals_by_board = dict(zip(_index_by_name(scored_boards), totals.values(), strict=True))
    _validate_totals(totals_by_board)
    if all_boards is None:
        all_boards = _infer_competition_boards(scored_boards)
    if unlisted_names := [name for name in totals_by_board if name not in all_boards]:
        raise VecheckError(f"`totals` has {quote_value(unlisted_names[0])}, which is not among `boards`. Add it there.")
    task_scores = _average_totals_by_task(totals_by_board, all_boards)
    return Standing(tasks=task_scores, overall=sum(task_scores.values()))


def _load_boards(boards: Iterable[ContractLike]) -> dict[str, Contract]:
    return _index_by_name(map(load_contract, [boards] if isinstance(boards, str) else boards))


def _index_by_name(boards: Iterable[Contract]) -> dict[str, Contract]:
    """Map each board's name to its contract, and reject duplicate names."""
    boards_by_name: dict[str, Contract] = {}
    for board in boards:
        if board.name in boards_by_name:
            raise VecheckError(f"The board {quote_value(board.name)} occurs more than once in `totals` or `boards`.")
        boards_by_name[board.name] = board
    return boards_by_name


def _validate_totals(totals_by_board: Mapping[str, float]) -> None:
    for name, total in totals_by_board.items():
        if not (isinstance(total, Real) and 0 <= float(total) <= 100):
            raise VecheckError(
                f"`totals` must have numbers from 0 to 100, got {quote_value(total)} for {quote_value(name)}."
            )


def _infer_competition_boards(scored_boards: list[Contract]) -> dict[str, Contract]:
    """Return the built-in boards of the phase of `scored_boards`, or only `scored_boards` if any is custom."""
    built_in_boards = {board.name: board for board in built_in_contracts()}
    if any(board.name not in built_in_boards for board in scored_boards):
        return _index_by_name(scored_boards)
    phases = {built_in_boards[board.name].phase for board in scored_boards}
    if len(phases) != 1 or None in phases:
        raise VecheckError(
            "`totals` must name portal boards of one phase, all validation or all test, "
            f"got {[board.name for board in scored_boards]}."
        )
    return {name: board for name, board in built_in_boards.items() if board.phase in phases}


def _average_totals_by_task(totals_by_board: Mapping[str, float], boards: Mapping[str, Contract]) -> dict[str, float]:
    """Compute the mean total of each task's boards. A board without a total counts as 0."""
    totals_by_task: dict[str, list[float]] = {}
    for name, board in boards.items():
        totals_by_task.setdefault(board.task, []).append(float(totals_by_board.get(name, 0)))
    return {task: sum(totals) / len(totals) for task, totals in totals_by_task.items()}
