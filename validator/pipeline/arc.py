"""Connects validated inputs to `challenges.arc`, for a contract with `challenge = "arc"`."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from vecheck.challenges.arc.results import PreparedTarget, evaluate_once, format_group_keys
from vecheck.challenges.arc.screen import (
    CONTEXT_COLUMN,
    CONTROL_LABEL,
    PERTURBATION_COLUMN,
    Screen,
    group_rows_by_context,
)
from vecheck.h5ad.elements import STRING_DTYPE, EncodedColumn
from vecheck.pipeline.arguments import AnnDataInput
from vecheck.pipeline.private_findings import list_configured_target_codes
from vecheck.pipeline.sources import ValidatedSource, validate_released_stage
from vecheck.pipeline.validate import ValidationResult
from vecheck.schemas import Contract, FileScore, Metrics, VecheckError
from vecheck.schemas.text import format_count
from vecheck.threads import limit_blas_threads


def _read_label_column(result: ValidationResult, name: str) -> EncodedColumn | None:
    """Read a column of obs. Its levels keep the order of the categories, on which the replicate's halves depend."""
    if isinstance(result.origin, Path):
        with result.reopen_document() as document:
            return document.read_obs_column(name)
    if result.origin.obs is None or name not in result.origin.obs:
        return None
    codes, levels = result.origin.obs[name].factorize(sort=True)
    return EncodedColumn(np.array(list(map(str, levels)), STRING_DTYPE), codes)


def open_screen(source: ValidatedSource) -> Screen:
    """Group the cells of `source`. Without a context column, they belong to the contract's context if it has one."""
    result = source.validation_result
    columns = {name: _read_label_column(result, name) for name in (CONTEXT_COLUMN, PERTURBATION_COLUMN)}
    listed_contexts = _get_listed_values(result.contract, CONTEXT_COLUMN)
    if columns[CONTEXT_COLUMN] is None and len(listed_contexts) == 1:
        codes = np.zeros(source.cell_count, np.intp)
        columns[CONTEXT_COLUMN] = EncodedColumn(np.array(listed_contexts, STRING_DTYPE), codes)
    contexts, perturbations = columns.values()
    if contexts is None or perturbations is None:
        name = PERTURBATION_COLUMN if perturbations is None else CONTEXT_COLUMN
        raise VecheckError(f"The {source.role} {result.report.path} has no obs[{name!r}]. Add that column.")
    scan = result.file_profile.x.scan
    assert scan
    if scan.fractional.count or scan.negative.count or scan.nonfinite.count:  # a contract can downgrade the findings
        raise VecheckError(f"The {source.role} {result.report.path} has values that are not counts. Pass raw counts.")
    groups = group_rows_by_context(contexts, perturbations)
    max_count = int(scan.max_value)
    return Screen(
        result.reopen_x_matrix, groups, source.gene_names, max_count, scan.nonzero_count, source.panel_columns
    )


def _get_listed_values(contract: Contract, column_name: str) -> tuple[str, ...]:
    return contract.obs[column_name].values if column_name in contract.obs else ()


def _open_target(source: ValidatedSource, contract: Contract) -> tuple[Screen, tuple[str, ...]]:
    """Return the target's controls and the groups that `contract` lists, and the notes for a result."""
    screen = open_screen(source)
    contexts = _get_listed_values(contract, CONTEXT_COLUMN) or list(screen.groups)
    labels = {*(_get_listed_values(contract, PERTURBATION_COLUMN) or screen.perturbations), CONTROL_LABEL}
    if missing_keys := {key for key in product(contexts, labels) if key[1] not in screen.groups.get(key[0], {})}:
        raise VecheckError(
            f"The target {source.validation_result.report.path} has no cells of {format_group_keys(missing_keys)}. "
            f"It needs {CONTROL_LABEL!r} cells and every perturbation of the contract, in each of its contexts."
        )
    groups = {name: {key: rows for key, rows in screen.groups[name].items() if key in labels} for name in contexts}
    screen = replace(screen, groups=groups)
    inactive_notes = [
        f"Warning: severity.{code} has no effect: under Arc's protocol, a file is not searched for the target's cells."
        for code in list_configured_target_codes(contract)
    ]
    return screen, (*_iter_target_notes(source, screen), *inactive_notes)


def _iter_target_notes(source: ValidatedSource, screen: Screen) -> Iterable[str]:
    yield from replace(source, retained_count_fraction=1).notes
    if ignored_count := source.cell_count - screen.cell_count:
        yield f"Ignored: {format_count(ignored_count, 'cell')} of the target, whose labels the contract does not list."
    if source.panel_columns is not None:
        yield "The target's genes were selected and ordered as in the contract. Library sizes cover only those genes."
    if not set(screen.perturbations) & set(screen.gene_names):
        yield "Warning: no perturbation is named after a gene of the panel, so none is left out of its own comparison."


@limit_blas_threads()
def compute_arc_metrics(validation_result: ValidationResult, target: AnnDataInput, contract: Contract) -> Metrics:
    """Return the raw metrics of an accepted prediction."""
    target_screen, notes = _open_target(validate_released_stage(target, "target", contract), contract)
    evaluation = evaluate_once(open_screen(ValidatedSource(validation_result)), target_screen)
    return Metrics(
        metrics=evaluation.raw_values,
        undefined=evaluation.undefined_reasons,
        groups=evaluation.build_group_metrics(),
        seed=0,
        notes=notes,
        report=validation_result.report,
    )


class ArcGroundTruth:
    """The validated and prepared `target`, as a `GroundTruthScorer`. It is read-only and has no open file."""

    unchanged_total = None

    def __init__(self, target: AnnDataInput, contract: Contract) -> None:
        source = validate_released_stage(target, "target", contract)
        self.target_name = source.validation_result.report.path
        screen, self.notes = _open_target(source, contract)
        self.gene_names = screen.gene_names
        with limit_blas_threads():
            self._target = PreparedTarget(screen)

    def load_prediction(self, validation_result: ValidationResult) -> Screen:
        """Group the cells of an accepted prediction. Its values are read only when it is scored."""
        return open_screen(ValidatedSource(validation_result))

    def estimate_leaked_fraction(self, prediction: Screen) -> None:
        """Return None, because a prediction is not searched for the target's cells."""

    def score_prediction(
        self, validation_result: ValidationResult, prediction: Screen, *, include_noise: bool = False
    ) -> FileScore:
        """Return 100 times Arc's scaled score. Arc's protocol has no estimate of noise, whatever `include_noise`."""
        file_score = FileScore.from_report(validation_result.report)
        with limit_blas_threads():
            evaluation = self._target.evaluate_prediction(prediction)
        skills = evaluation.build_skills()
        total = math.fsum(skill.points for skill in skills.values())
        groups = evaluation.build_group_scores()
        return file_score.model_copy(
            update={"total": total, "seed_totals": (total,), "metrics": skills, "groups": groups}
        )
