"""Run the rules of a contract's plug-ins on a profiled input, and record their results and failures in the profile."""

import operator
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from vecheck.h5ad.reader import H5adDocument, open_h5ad_document
from vecheck.hdf5.errors import ReadError
from vecheck.pipeline.plugin_data import iter_dense_blocks, read_obs_dataframe
from vecheck.plugin_loader import PLUGIN_EXCEPTIONS, format_exception, load_plugin_definitions
from vecheck.profiling.profile import FileProfile
from vecheck.rules.plugin_rules import PluginRule, Submission
from vecheck.rules.registry import RuleSkippedError, Violation, take_examples
from vecheck.schemas import Contract, VecheckError
from vecheck.schemas.errors import print_debug_traceback
from vecheck.schemas.report import SEVERITIES
from vecheck.schemas.text import MAX_EXAMPLES, format_count

if TYPE_CHECKING:
    from vecheck.pipeline.in_memory import InMemoryDocument


def run_plugin_rules(origin: Path | InMemoryDocument, profile: FileProfile, contract: Contract) -> FileProfile:
    """Return `profile` with the results of the plug-ins' rules. A rule that raises makes the verdict `unchecked`.

    The rules are skipped only if a read error, which already rejects the input, leaves it without X, obs or var.
    """
    rules = list(load_plugin_definitions(contract, PluginRule).values())
    is_readable = profile.x.scan and profile.var.names is not None and profile.obs.names is not None
    if not rules or (profile.storage.read_errors and not is_readable):
        return profile
    signature = profile.storage.file_signature
    try:
        with (
            open_h5ad_document(origin, contract.limits, signature) if isinstance(origin, Path) else nullcontext(origin)
        ) as document:
            return _run_rules_on_document(rules, document, profile)
    except VecheckError:
        if profile.storage.read_errors:
            return profile
        raise


def add_plugin_failure(profile: FileProfile, cause: str) -> FileProfile:
    """Record a plug-in's failure, which the rule `file-unchecked` reports."""
    return profile._replace(plugin_failures=(*profile.plugin_failures, cause))


def _run_rules_on_document(
    rules: list[PluginRule], document: H5adDocument | InMemoryDocument, profile: FileProfile
) -> FileProfile:
    matrix = document.get_x_matrix()
    gene_names = profile.var.names
    assert matrix
    assert gene_names is not None
    read_obs = cache(partial(read_obs_dataframe, document))
    results: dict[str, list[Violation] | str] = {}
    for rule in rules:
        violations: list[Violation] = []
        try:
            submission = Submission(matrix.shape, gene_names, read_obs, partial(iter_dense_blocks, matrix))
            returned = rule.check_submission(submission)
            violations.extend(map(_normalize_violation, () if returned is None else returned))
            skip_reason = None
        except RuleSkippedError as error:
            skip_reason = str(error)
        except PLUGIN_EXCEPTIONS as error:
            if isinstance(error, ReadError) and profile.storage.read_errors:  # such as a corrupted column of obs
                skip_reason = "the file could not be read"
            else:
                print_debug_traceback()
                profile = add_plugin_failure(profile, f"the plug-in rule {rule.code} raised {format_exception(error)}")
                skip_reason = "the plug-in failed"
        results[rule.code] = list(_limit_violations(violations, rule)) or skip_reason or []
    return profile._replace(plugin_results=results)


def _normalize_violation(violation: object) -> Violation:
    """Validate what a plug-in yielded, and convert its count and examples to the types of a finding."""
    if not isinstance(violation, Violation):
        raise TypeError(f"a rule must yield Violation objects, got {type(violation).__name__}")
    texts = (violation.location, violation.message, violation.remedy or "", violation.script or "")
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("`location`, `message`, `remedy` and `script` of a Violation must be strings")
    if violation.severity not in (None, *SEVERITIES):
        raise ValueError(f"`severity` must be one of {', '.join(SEVERITIES)}, got {violation.severity!r}")
    count = None if violation.count is None else operator.index(violation.count)
    return replace(violation, count=count, examples=take_examples(violation.examples))


def _limit_violations(violations: list[Violation], rule: PluginRule) -> Iterator[Violation]:
    """Yield the `MAX_EXAMPLES` most severe violations. The last one states how many are omitted."""
    violations = sorted(violations, key=lambda violation: SEVERITIES.index(violation.severity or rule.severity))
    if len(violations) <= MAX_EXAMPLES:
        yield from violations
        return
    *first_violations, last_violation = violations[:MAX_EXAMPLES]
    omitted = format_count(len(violations) - MAX_EXAMPLES, "more violation")
    yield from first_violations
    yield replace(last_violation, message=f"{last_violation.message} The rule found {omitted}.")
