"""Rules that compare the gene names and their order with the contract's panel."""

from collections.abc import Callable, Iterator
from functools import partial, wraps

from vecheck.profiling.profile import FileProfile
from vecheck.rules.gene_names import (
    ENSEMBL_ID_PATTERN,
    are_ensembl_ids,
    can_drop_to_panel,
    correct_gene_names,
    describe_spelling_difference,
    find_duplicate_gene_columns,
    find_gene_name_corrections,
    find_panel_column,
    is_panel_in_any_order,
)
from vecheck.rules.messages import FILL_GENES_REMEDY, format_corrections, format_values, prepend_panel_definition
from vecheck.rules.registry import (
    WRONG_BOARD_CODES,
    RuleCheck,
    RuleSkippedError,
    Violation,
    register_rule,
    require_value,
    take_examples,
)
from vecheck.schemas import Contract, built_in_contracts
from vecheck.schemas.panel import compute_panel_fingerprint, compute_spelling_free_fingerprint, find_spreadsheet_dates
from vecheck.schemas.text import format_count, format_examples, quote_value

_SELECT_PANEL_SCRIPT = "adata = adata[:, panel].copy()"
_DROP_GENES_SCRIPT = "adata = adata[:, adata.var_names.isin(panel) & ~adata.var_names.duplicated()].copy()"
_SORT_GENES_SCRIPT = """panel_indices = {name: index for index, name in enumerate(panel)}
adata = adata[:, np.argsort([panel_indices.get(name, len(panel)) for name in adata.var_names], kind="stable")].copy()"""
_CORRECT_SPELLING_SCRIPT = """from vecheck.schemas import spelling_free
meant = {spelling_free(name): name for name in panel} | {name: name for name in panel}
adata.var_names = [meant.get(name) or meant.get(spelling_free(name), name) for name in adata.var_names]"""
_UNUSABLE_NAME_CODES = (*WRONG_BOARD_CODES, "genes-unnamed", "genes-identifiers")

register_gene_rule = partial(register_rule, suppressed_by=_UNUSABLE_NAME_CODES, scope="submission", scorer_refuses=True)


def _run_on_panel_mismatch(check: Callable[[list[str], FileProfile, Contract], Iterator[Violation]]) -> RuleCheck:
    """Call `check` with the gene names, and only if they differ from the panel."""

    @wraps(check)
    def check_mismatch(profile: FileProfile, contract: Contract) -> Iterator[Violation]:
        gene_names = require_value(profile.var.names, "var")
        if not profile.var.matches_panel:
            yield from check(gene_names, profile, contract)

    return check_mismatch


def _require_panel_names(contract: Contract) -> tuple[str, ...]:
    if contract.genes.names is None:
        raise RuleSkippedError("vecheck does not have the panel's names (add them with vecheck genes add)")
    return contract.genes.names


def _format_gene_columns(names_by_column: dict[int, str]) -> str:
    descriptions = (f"{quote_value(name)} (column {column})" for column, name in names_by_column.items())
    return format_examples(descriptions, len(names_by_column))


def _format_date_note(gene_names: list[str]) -> str:
    dates = find_spreadsheet_dates(gene_names)
    return f" A spreadsheet has turned names into dates, such as {quote_value(dates[0])}." if dates else ""


@register_gene_rule(
    "genes-other-board",
    remedy="Check the file against its own board, or submit the right file.",
    fix="drop-genes",
    suppressed_by=(),
)
@_run_on_panel_mismatch
def check_other_board_panel(gene_names: list[str], profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """The genes are exactly those of another board.

    The scorer takes only the panel of the board that the file is sent to.
    """
    board_names = _find_matching_boards(gene_names, profile)
    if not board_names:
        return
    panel_names = contract.genes.names or ()
    missing_names = sorted(set(panel_names).difference(gene_names))
    extra_names = sorted(set(gene_names).difference(panel_names)) if panel_names else []
    message = (
        f"The file has the {len(gene_names):,} genes of {', '.join(board_names)}. "
        f"The panel of {contract.name} has {contract.genes.count:,} genes."
    )
    for verb, names in (("lacks", missing_names), ("also has", extra_names)):
        if names:
            message += f" The file {verb} {format_values(names)}."
    can_drop = bool(panel_names) and not missing_names
    remedy = "If the file is for one of those boards, name that board with -c, or under [tool.vecheck]. "
    remedy += f"For {contract.name}, keep only the panel's genes:" if can_drop else "If not, this is the wrong file."
    yield Violation(
        "/var",
        message,
        remedy,
        script=prepend_panel_definition(_DROP_GENES_SCRIPT, contract) if can_drop else "",
        count=len(missing_names + extra_names) or None,
        examples=take_examples(missing_names + extra_names),
        can_fix=can_drop,
    )


def _find_matching_boards(gene_names: list[str], profile: FileProfile) -> list[str]:
    """Name the built-in boards with exactly these genes, preferring those that also accept the cell count."""
    fingerprint = compute_panel_fingerprint(gene_names)
    boards = [board for board in built_in_contracts() if board.phase and board.genes.sha256 == fingerprint]
    cell_count = len(profile.obs.names) if profile.obs.names is not None else 0
    accepting_boards = [board for board in boards if board.cells.is_in_range(cell_count)]
    return [board.name for board in accepting_boards or boards]


@register_gene_rule(
    "genes-transposed",
    remedy="Put the cells in the rows:",
    script="adata = adata.T.copy()",
    fix="transpose",
    suppressed_by=(),
)
@_run_on_panel_mismatch
def check_transposed_matrix(gene_names: list[str], profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """Genes are in the rows and cells in the columns.

    The scorer reads each row as a cell, and finds no gene of the panel.
    """
    panel = contract.genes
    if profile.obs.names is None or len(profile.obs.names) != panel.count:
        return
    row_names = profile.obs.names.tolist()
    has_panel_in_rows = (
        panel.is_same_panel(row_names) or compute_spelling_free_fingerprint(row_names) == panel.spelling_free_sha256
    )
    if has_panel_in_rows or (len(row_names) > len(gene_names) and all(name.isdigit() for name in gene_names)):
        reason = "obs holds the panel's genes" if has_panel_in_rows else "it has as many rows as the panel has genes"
        yield Violation("/X", f"The matrix of {len(row_names):,} × {len(gene_names):,} is transposed: {reason}.")


@register_gene_rule(
    "genes-unnamed", remedy="Give each column the name of the gene that it holds.", suppressed_by=WRONG_BOARD_CODES
)
@_run_on_panel_mismatch
def check_unnamed_genes(gene_names: list[str], profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """The genes have numbers where their names should be.

    The scorer compares the names with the panel, and refuses the file.
    """
    if not gene_names or not all(name.isdigit() for name in gene_names) or find_panel_column(profile, contract.genes):
        return
    message = f"The genes have numbers in place of names: {format_values(gene_names)}."
    if len(gene_names) == contract.genes.count:
        remedy = "Give the columns their names. Use these lines only if you are sure that the order is the panel's:"
        script = prepend_panel_definition("adata.var_names = panel", contract)
        yield Violation("/var", message, remedy, script, count=len(gene_names), examples=take_examples(gene_names))
    else:
        yield Violation("/var", message, count=len(gene_names), examples=take_examples(gene_names))


@register_gene_rule(
    "genes-identifiers",
    remedy="Use the panel's gene symbols as var_names.",
    fix="rename",
    suppressed_by=(*WRONG_BOARD_CODES, "genes-unnamed"),
)
@_run_on_panel_mismatch
def check_gene_identifiers(gene_names: list[str], profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """The index of `var` holds Ensembl IDs or other identifiers, not the panel's symbols.

    The scorer reads only the index of `var`, and none of its columns.
    """
    panel = contract.genes
    if column_name := find_panel_column(profile, panel):
        # anndata cannot write a column named "_index", so the script removes it.
        expression = f"adata.var.pop({column_name!r})" if column_name == "_index" else f"adata.var[{column_name!r}]"
        yield Violation(
            "/var",
            f"var_names begins with {quote_value(gene_names[0])}, "
            f"but the panel's names are in adata.var[{quote_value(column_name)}].",
            remedy="Make that column the index:",
            script=f"adata.var.index = list({expression})",
            requires_panel_names=not (panel.names or panel.is_same_panel(profile.var.text_columns[column_name])),
        )
    elif are_ensembl_ids(gene_names) and not are_ensembl_ids(panel.names or ()):
        message = f"var_names are Ensembl IDs, such as {quote_value(gene_names[0])}, but the panel has gene symbols."
        identifiers = list(filter(ENSEMBL_ID_PATTERN.match, gene_names))
        yield Violation("/var", message, count=len(identifiers), examples=take_examples(identifiers), can_fix=False)


@register_gene_rule(
    "genes-spelling", remedy="Copy the names from the panel, and do not call var_names_make_unique():", fix="respell"
)
@_run_on_panel_mismatch
def check_gene_spelling(gene_names: list[str], _: FileProfile, contract: Contract) -> Iterator[Violation]:
    """Gene names differ from the panel's in letter case, in spaces, in `-1` for `.1`, or as `b'Gata4'` does.

    The scorer compares names letter by letter.
    """
    panel = contract.genes
    script = prepend_panel_definition(_CORRECT_SPELLING_SCRIPT, contract)
    if panel.names:
        if corrections := find_gene_name_corrections(gene_names, panel.names):
            message = (
                f"The names are not the panel's, because {describe_spelling_difference(gene_names)}. "
                f"This affects {format_count(len(corrections), 'gene')}: {format_corrections(corrections)}."
            )
            yield Violation("/var", message, script=script, count=len(corrections), examples=take_examples(corrections))
    elif (
        not is_panel_in_any_order(gene_names, panel)
        and compute_spelling_free_fingerprint(gene_names) == panel.spelling_free_sha256
    ):
        message = f"These are the panel's genes, but {describe_spelling_difference(gene_names)}."
        yield Violation("/var", message, script=script, requires_panel_names=True)


@register_gene_rule(
    "genes-repeated",
    remedy="Keep one column for each gene. If two genes of the panel share a symbol, the second ends in .1.",
    fix="drop-genes",
)
@_run_on_panel_mismatch
def check_duplicate_genes(gene_names: list[str], profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """A gene name occurs more than once.

    The panel names each gene once, so the scorer refuses the file.
    """
    duplicates = find_duplicate_gene_columns(gene_names)
    if not duplicates:
        return
    descriptions = (
        f"{quote_value(name)} at columns {format_examples(map(str, columns), len(columns))}"
        for name, columns in duplicates.items()
    )
    can_drop = can_drop_to_panel(gene_names, profile, contract.genes)
    yield Violation(
        "/var",
        f"The file repeats {format_count(len(duplicates), 'gene')}: {format_examples(descriptions, len(duplicates))}.",
        remedy="The copies hold the same values. Keep one column for each gene:" if can_drop else None,
        script=prepend_panel_definition(_DROP_GENES_SCRIPT, contract) if can_drop else "",
        count=len(duplicates),
        examples=take_examples(duplicates),
        can_fix=can_drop,
        requires_panel_names=can_drop and not contract.genes.names,
    )


@register_gene_rule(
    "genes-missing",
    remedy=f"Predict every gene of the panel. {FILL_GENES_REMEDY}",
)
@_run_on_panel_mismatch
def check_missing_genes(gene_names: list[str], _: FileProfile, contract: Contract) -> Iterator[Violation]:
    """The file lacks genes of the panel.

    The scorer needs a column for every gene of the panel.
    """
    panel_names = _require_panel_names(contract)
    present_names = set(correct_gene_names(gene_names, panel_names))
    missing_genes = {column: name for column, name in enumerate(panel_names) if name not in present_names}
    if missing_genes:
        message = (
            f"The file lacks {len(missing_genes):,} of the panel's {len(panel_names):,} genes: "
            f"{_format_gene_columns(missing_genes)}."
        )
        yield Violation("/var", message, count=len(missing_genes), examples=take_examples(missing_genes.values()))


@register_gene_rule("genes-extra", remedy="Keep only the panel's genes:", fix="drop-genes")
@_run_on_panel_mismatch
def check_extra_genes(gene_names: list[str], profile: FileProfile, contract: Contract) -> Iterator[Violation]:
    """The file has genes that are not in the panel.

    The scorer does not drop the other genes for you. It refuses the file.
    """
    panel_names = _require_panel_names(contract)
    allowed_names = set(panel_names)
    corrected_names = correct_gene_names(gene_names, panel_names)
    extra_genes = {column: name for column, name in enumerate(corrected_names) if name not in allowed_names}
    if not extra_genes:
        return
    can_drop = can_drop_to_panel(gene_names, profile, contract.genes)
    yield Violation(
        "/var",
        f"The file has {format_count(len(extra_genes), 'gene')} outside the panel: "
        f"{_format_gene_columns(extra_genes)}.{_format_date_note(corrected_names)}",
        remedy=None if can_drop else "Rename those that stand for a gene of the panel, and drop the others.",
        script=prepend_panel_definition(_DROP_GENES_SCRIPT, contract) if can_drop else "",
        count=len(extra_genes),
        examples=take_examples(extra_genes.values()),
        can_fix=can_drop,
    )


@register_gene_rule("genes-order", remedy="Reorder the columns:", fix="reorder")
@_run_on_panel_mismatch
def check_gene_order(gene_names: list[str], _: FileProfile, contract: Contract) -> Iterator[Violation]:
    """The file has the panel's genes in another order.

    The scorer compares columns by position, so it takes only the panel's own order.
    """
    if contract.genes.names:
        yield from _iter_order_violations(gene_names, contract.genes.names, contract)
    elif is_panel_in_any_order(gene_names, contract.genes):
        script = prepend_panel_definition(_SELECT_PANEL_SCRIPT, contract)
        yield Violation("/var", "These are the right genes in another order.", script=script, requires_panel_names=True)


def _iter_order_violations(
    gene_names: list[str], panel_names: tuple[str, ...], contract: Contract
) -> Iterator[Violation]:
    """Compare the relative order of the genes that are in both the file and the panel."""
    corrected_names = correct_gene_names(gene_names, panel_names)
    common_names = set(corrected_names).intersection(panel_names)
    actual_order = [name for name in dict.fromkeys(corrected_names) if name in common_names]
    expected_order = [name for name in dict.fromkeys(panel_names) if name in common_names]
    name_pairs = zip(actual_order, expected_order, strict=True)
    mismatches = {actual: expected for actual, expected in name_pairs if actual != expected}
    if not mismatches:
        return
    actual, expected = next(iter(mismatches.items()))
    summary = "Only the order differs" if sorted(gene_names) == sorted(panel_names) else "The order differs too"
    is_permutation = len(corrected_names) == len(common_names) == len(panel_names)
    yield Violation(
        "/var",
        f"{summary}: {len(mismatches):,} genes are out of place. "
        f"The first is in column {corrected_names.index(actual)}, "
        f"which has {quote_value(actual)} where the panel has {quote_value(expected)}.",
        script=prepend_panel_definition(_SELECT_PANEL_SCRIPT if is_permutation else _SORT_GENES_SCRIPT, contract),
        count=len(mismatches),
        examples=take_examples(mismatches),
    )


@register_gene_rule(
    "genes-mismatch",
    remedy="To see which genes differ, run vecheck genes add PANEL once. PANEL is a text list or a released .h5ad.",
    suppressed_by=(*_UNUSABLE_NAME_CODES, "genes-spelling", "genes-order"),
    is_applicable=lambda contract: not contract.genes.names,
)
@_run_on_panel_mismatch
def check_panel_fingerprint(gene_names: list[str], _: FileProfile, contract: Contract) -> Iterator[Violation]:
    """The genes differ from the panel. vecheck has only the panel's fingerprint, so it cannot say which.

    The scorer takes only the panel's names, in the panel's order.
    """
    panel = contract.genes
    distinct_names = list(dict.fromkeys(gene_names))
    if len(distinct_names) < len(gene_names) and is_panel_in_any_order(distinct_names, panel):
        return  # "genes-repeated" reports the only difference
    if len(gene_names) != panel.count:
        message = f"The file has {format_count(len(gene_names), 'gene')}, but {contract.name} has {panel.count:,}."
    else:
        difference = "some names differ" if panel.order_free_sha256 else "their names or their order differ"
        message = (
            f"The file has {panel.count:,} genes, as it should, but {difference}. "
            f"Their fingerprint is {compute_panel_fingerprint(gene_names)}, and the panel's is {panel.sha256}."
            f"{_format_date_note(gene_names)}"
        )
    yield Violation("/var", message)
