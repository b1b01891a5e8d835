"""Rules on the cell count, in total and per group."""

from collections.abc import Iterator

import numpy as np

from vecheck.profiling.profile import FileProfile
from vecheck.rules.registry import WRONG_BOARD_CODES, Violation, register_rule, require_value, take_examples
from vecheck.schemas import Contract
from vecheck.schemas.contract import GroupRange
from vecheck.schemas.text import format_count, format_examples, quote_value


def build_sampling_script(cell_count: int, seed: int = 0, *, replace: bool = False) -> str:
    """Build a script that samples `cell_count` cells and preserves their order."""
    rows_expression = f"np.random.default_rng({seed}).choice(adata.n_obs, {cell_count}, replace={replace})"
    return f"adata = adata[np.sort({rows_expression})].copy()"


def build_group_sampling_script(group_range: GroupRange, seed: int = 0) -> str:
    """Build a script that samples at most `group_range.max` cells per group and preserves their order."""
    return (
        f"order = np.random.default_rng({seed}).permutation(adata.n_obs)\n"
        f"turn = adata.obs.iloc[order].groupby({list(group_range.by)!r}, observed=True).cumcount().to_numpy()\n"
        f"adata = adata[np.sort(order[turn < {group_range.max}])].copy()"
    )


@register_rule(
    "cells-count",
    remedy="Draw cells at random until their number is in range.",
    fix="subsample",
    suppressed_by=WRONG_BOARD_CODES,
    scope="submission",
)
def check_cell_count(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """The number of cells is outside the contract's range. The range includes both of its ends.

    The portal refuses such a file.
    """
    cell_count = len(require_value(profile.obs.names, "obs"))
    allowed_count = contract.cells.clamp_count(cell_count)
    if allowed_count == cell_count:
        return
    message = f"The file has {format_count(cell_count, 'cell')}, but {contract.name} takes {contract.cells}."
    if contract.cells.per or not cell_count:
        yield Violation("/obs", message, "Predict the number of cells that the contract asks for.", can_fix=False)
    elif allowed_count < cell_count:
        remedy = "Draw cells at random. Do not take the first rows, because a stage is stored section by section:"
        yield Violation("/obs", message, remedy, build_sampling_script(allowed_count), count=cell_count)
    else:
        remedy = "Predict more cells, or repeat some by drawing with replacement:"
        script = build_sampling_script(allowed_count, replace=True)
        yield Violation("/obs", message, remedy, script, count=cell_count, can_fix=False)


@register_rule(
    "cells-per-group",
    remedy="Predict that number of cells for each group. If a group has too many, draw them at random.",
    fix="subsample",
    suppressed_by=(*WRONG_BOARD_CODES, "obs-absent", "obs-missing", "obs-unknown", "obs-incomplete", "labels-absent"),
    is_applicable=lambda contract: contract.cells.per is not None,
    scope="submission",
)
def check_cells_per_group(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """A group of cells is smaller or larger than the contract's `[cells.per]` allows.

    The organisers compare each group with the same group of their own cells.
    """
    group_range = require_value(contract.cells.per, "[cells.per]")
    groups = require_value(profile.obs.groups, " and ".join(f"obs[{name!r}]" for name in group_range.by))
    invalid_sizes = {key: size for key, size in groups.sizes.items() if not group_range.is_in_range(size)}
    invalid_count = len(invalid_sizes) + groups.missing_group_count
    if not invalid_count:
        return
    invalid_groups = [*invalid_sizes.items(), *((key, 0) for key in groups.missing_group_examples)]
    descriptions = (f"{' and '.join(map(quote_value, key))} has {size:,}" for key, size in invalid_groups)
    examples = format_examples(descriptions, invalid_count, "; ")
    are_all_too_large = not groups.missing_group_count and min(invalid_sizes.values()) > group_range.min
    yield Violation(
        "/obs",
        f"{contract.name} takes {group_range} cells for each {' and '.join(group_range.by)}. "
        f"The number is wrong in {format_count(invalid_count, 'group')}: {examples}.",
        remedy="Draw each group's cells at random:" if are_all_too_large else None,
        script=build_group_sampling_script(group_range) if are_all_too_large else None,
        count=invalid_count,
        examples=take_examples(", ".join(key) for key, _ in invalid_groups),
        can_fix=are_all_too_large,
    )


@register_rule(
    "cells-empty-group",
    remedy="Predict counts for those groups. If the model has no answer, repeat control cells under their labels.",
    suppressed_by=(*WRONG_BOARD_CODES, "obs-absent", "labels-absent"),
    is_applicable=lambda contract: contract.cells.per is not None and not contract.cells.per.allow_empty,
    scope="submission",
)
def check_empty_groups(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """All cells of a group hold only zeros, and the contract sets `cells.per.allow_empty = false`.

    The organisers refuse such a file.
    """
    groups = require_value(profile.obs.groups, "The grouping columns of obs")
    empty_cell_groups = groups.group_indices[require_value(profile.x.scan, "X").empty_cell_indices]
    empty_counts = np.bincount(empty_cell_groups[empty_cell_groups >= 0], minlength=len(groups.sizes))
    if keys := [key for (key, size), count in zip(groups.sizes.items(), empty_counts, strict=True) if count == size]:
        examples = format_examples((" and ".join(map(quote_value, key)) for key in keys), len(keys), "; ")
        message = f"Every value is zero in {format_count(len(keys), 'group')}: {examples}."
        yield Violation("/X", message, count=len(keys), examples=take_examples(map(", ".join, keys)))
