"""Rules on the raw count layer, for contracts that check or require it."""

from collections.abc import Iterator
from dataclasses import replace

from vecheck.profiling import thresholds
from vecheck.profiling.profile import FileProfile
from vecheck.rules.file import is_raw_shape_error
from vecheck.rules.messages import format_values
from vecheck.rules.population import POPULATION_CODES
from vecheck.rules.registry import WRONG_BOARD_CODES, Violation, register_rule, require_value
from vecheck.rules.scale import SCALE_CODES
from vecheck.rules.values import build_flagged_values_violation
from vecheck.schemas import Contract
from vecheck.schemas.text import format_count


def _is_raw_layer_enabled(contract: Contract) -> bool:
    return contract.raw.is_enabled


def _get_layer_path(contract: Contract) -> str:
    return f"/layers/{contract.raw.layer}"


def _attach_remedy(violation: Violation, remedy: str, contract: Contract) -> Violation:
    """Set `remedy`, and suggest removing the layer if the contract does not require it."""
    if contract.raw.required:
        return replace(violation, remedy=remedy, can_fix=False)
    script = f"del adata.layers[{contract.raw.layer!r}]"
    return replace(violation, remedy=f"{remedy} The layer is optional, so you may also remove it:", script=script)


@register_rule(
    "raw-absent",
    remedy="Store the counts that X was made from in that layer.",
    is_applicable=lambda contract: contract.raw.required,
    suppressed_by=WRONG_BOARD_CODES,
    scope="submission",
)
def check_raw_layer_present(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """The contract requires a layer of raw counts, and the file has none of that name.

    The organisers need the counts for calculations that X does not allow.
    """
    layer_names = profile.storage.layer_names
    if contract.raw.layer not in layer_names:
        layers_note = f"It has {format_values(layer_names)}." if layer_names else "It has no other layer either."
        yield Violation(_get_layer_path(contract), f"The file has no layer {contract.raw.layer!r}. {layers_note}")


@register_rule(
    "raw-shape",
    remedy="Give the layer the shape of X, or remove it.",
    fix="strip",
    is_applicable=_is_raw_layer_enabled,
    scorer_refuses=True,
)
def check_raw_layer_shape(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """The layer of raw counts is not a matrix of X's shape.

    anndata refuses to load a layer whose shape differs from X's.
    """
    for error in profile.storage.read_errors:
        if is_raw_shape_error(error, contract):
            violation = Violation(error.path, f"The raw layer {error.cause}.")
            yield _attach_remedy(violation, "Give it the shape of X.", contract)


@register_rule(
    "raw-values",
    remedy="Store the counts in that layer, or remove the layer.",
    fix="strip",
    is_applicable=_is_raw_layer_enabled,
    suppressed_by=("raw-shape",),
    scope="submission",
    portal_behavior="nothing",
)
def check_raw_layer_values(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """The layer of raw counts holds something other than finite whole numbers of 0 or more.

    Any program that reads the layer treats its values as counts.
    """
    require_value(profile.x.scan, "X")
    scan = profile.layers.raw_scan
    if not scan:
        return
    entries_by_kind = {"NaN or infinite": scan.nonfinite, "negative": scan.negative, "fractional": scan.fractional}
    for kind, entries in entries_by_kind.items():
        if entries.count:
            description = f"The raw layer has {format_count(entries.count, f'{kind} value')}"
            violation = build_flagged_values_violation(_get_layer_path(contract), description, entries, profile)
            yield _attach_remedy(violation, "Store the counts in that layer.", contract)


@register_rule(
    "raw-unrelated",
    severity="warning",
    remedy="The layer may belong to other cells, or have another order. Build it again, or remove it.",
    fix="strip",
    is_applicable=_is_raw_layer_enabled,
    suppressed_by=(
        *("genes-transposed", "values-nonfinite", "values-negative", "values-extreme", "raw-shape", "raw-values"),
        *SCALE_CODES,
        *POPULATION_CODES,
    ),
    scope="submission",
)
def check_raw_layer_correlation(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """X was not made from the layer of raw counts. In a sample of cells, the two do not correlate.

    One of the two holds other cells or genes than `obs` and `var` say.
    """
    require_value(profile.x.scan, "X")
    if profile.layers.raw_correlation is not None and profile.layers.raw_correlation < thresholds.MIN_RAW_CORRELATION:
        correlation = round(profile.layers.raw_correlation, 2) + 0.0  # the addition turns -0.0 into 0.0
        message = f"X does not match the raw layer. Their correlation is {correlation:.2f}, and should be near 1."
        remedy = "The layer may belong to other cells, or have another order. Build it again."
        yield _attach_remedy(Violation(_get_layer_path(contract), message), remedy, contract)
