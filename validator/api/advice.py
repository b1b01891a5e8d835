"""The advice of `--why`: `vecheck.apply_remedy`, and the measurement of what each remedy gains."""

from collections.abc import Callable
from functools import cache
from itertools import count
from pathlib import Path

from anndata import AnnData

from vecheck.config.resolver import ContractLike, ContractResolver
from vecheck.pipeline.arguments import AnnDataInput, to_optional_path
from vecheck.pipeline.score import LoadedPrediction, PreparedGroundTruth
from vecheck.pipeline.validate import InputOrigin, ValidationResult, validate_input
from vecheck.render.messages import MIN_SIGNIFICANT_GAIN
from vecheck.repair.released_cells import ReleasedStage
from vecheck.repair.remedied_prediction import RemedyApplier, to_anndata
from vecheck.repair.remedies import REMEDIES, RemedyInputs, RemedyName, list_remedies, transform_cells
from vecheck.schemas import Contract, FileScore, Report, VecheckError, Why
from vecheck.schemas.arguments import validate_arguments
from vecheck.schemas.report import NotScoredError
from vecheck.scoring.attribution.gene_means import reduce_prediction
from vecheck.scoring.dataset import CellDataset

_MIN_ESTIMATED_GAIN = MIN_SIGNIFICANT_GAIN / 2  # on a sample; a remedy below it is not applied to all cells


@validate_arguments
def apply_remedy(
    prediction: AnnDataInput, remedy: RemedyName, contract: ContractLike = None, *, against: AnnDataInput
) -> AnnData:
    """Apply one of the remedies that `--why` advises. It needs no target, so it also applies to your real submission.

    Args:
        prediction: An accepted prediction, as a path or an AnnData. It is never changed.
        remedy: The name in the `script` of the advice. A remedy that was not advised can lose points.
        contract: As for `check`.
        against: The last released stage, or the wild type.

    Returns:
        A new AnnData with as many cells, ready for `write_h5ad`.

    Raises:
        NotScoredError: The prediction is not accepted. The error holds its `report`.
        VecheckError: `against` cannot be used, or the remedy does not apply.

    Example:
        >>> vecheck.apply_remedy("good.h5ad", "halve-change", "T3:gata4", against="wild_type.h5ad").shape
        (2000, 500)
    """
    result = validate_input(prediction, ContractResolver(contract).resolve_contract(to_optional_path(prediction)))
    if not result.report.accepted:
        raise NotScoredError(result.report)
    panel_contract = result.contract.attach_gene_names(result.file_profile.var.names or [])
    return RemedyApplier(result, ReleasedStage(against, panel_contract)).build_adata(remedy)


class Advisor:
    """Measures the remedies of a scorer's predictions. The reference is read on first use, and then kept."""

    def __init__(self, reference: InputOrigin, contract: Contract, ground_truth: PreparedGroundTruth) -> None:
        self._reference = reference
        self._stage = ReleasedStage(reference if isinstance(reference, Path) else to_anndata(reference), contract)
        self._ground_truth = ground_truth

    def add_advice(
        self,
        file_score: FileScore,
        prediction: ValidationResult,
        cells: CellDataset,
        score_prediction: Callable[[ValidationResult], FileScore],
    ) -> FileScore:
        """Apply the remedies of each cause in `file_score.why`, score the results, and advise the best one.

        `cells` are the loaded cells of `prediction`.
        """
        applier = RemedyApplier(prediction, self._stage)
        contract = prediction.contract.attach_gene_names(prediction.file_profile.var.names or [])
        estimate_gain = self._make_gain_estimator(prediction, cells)

        @cache
        def measure_gain(name: RemedyName) -> float:
            try:
                if estimate_gain and estimate_gain(name) < _MIN_ESTIMATED_GAIN:
                    return 0
                result = score_prediction(validate_input(applier.build_adata(name), contract))
            except VecheckError:
                return 0
            if result.total is None or _get_warning_codes(result) - _get_warning_codes(file_score):
                return 0
            return result.total - (file_score.total or 0)

        def advise_cause(attribution: Why) -> Why:
            name = max(list_remedies(attribution.cause, contract), key=measure_gain, default=None)
            if name is None or measure_gain(name) < MIN_SIGNIFICANT_GAIN:
                return attribution
            base_gain = measure_gain("calibrate") if REMEDIES[name].includes_calibration else 0
            if measure_gain(name) - base_gain < MIN_SIGNIFICANT_GAIN:
                return attribution
            update = {
                "advice": REMEDIES[name].advice,
                "reachable_points": round(measure_gain(name), 2),
                "script": _build_script(name, prediction, self._reference),
            }
            return attribution.model_copy(update=update)

        return file_score.model_copy(update={"why": tuple(map(advise_cause, file_score.why))})

    def _make_gain_estimator(
        self, prediction: ValidationResult, cells: CellDataset
    ) -> Callable[[RemedyName], float] | None:
        """Return a function that measures a remedy on a sample of `cells`, or None if they are not sampled.

        For a remedy that includes calibration, it gives the gain over calibration alone.
        """
        sample = cells if prediction.contract.group_columns else reduce_prediction(cells)
        if sample is cells:
            return None
        inputs = RemedyInputs(sample, self._stage)

        @cache
        def compute_total(name: RemedyName | None) -> float:
            remedied = LoadedPrediction(transform_cells(name, inputs).to_dataset(sample) if name else sample, {})
            return self._ground_truth.score_prediction(prediction, remedied).total or 0

        def estimate_gain(name: RemedyName) -> float:
            gain = compute_total(name) - compute_total(None)
            if gain >= _MIN_ESTIMATED_GAIN and REMEDIES[name].includes_calibration:
                return min(gain, compute_total(name) - compute_total("calibrate"))
            return gain

        return estimate_gain


def _get_warning_codes(report: Report) -> set[str]:
    return {finding.code for finding in report.findings if finding.severity != "note"}


def _build_script(name: RemedyName, prediction: ValidationResult, reference: InputOrigin) -> str:
    """Return Python code that applies the remedy. An input that has no file is a variable, which a comment lists."""
    path = prediction.origin if isinstance(prediction.origin, Path) else None
    specifier = _get_contract_specifier(prediction.contract)
    source = f"anndata.read_h5ad({str(path)!r})" if path else "adata"
    contract = repr(specifier) if specifier else "contract"
    stage = repr(str(reference)) if isinstance(reference, Path) else "reference"
    variables = [argument for argument in (source, contract, stage) if argument.isidentifier()]
    lines = [f"# Set these variables first: {', '.join(variables)}."] if variables else []
    lines += ["import anndata", "import vecheck", f"adata = {source}"] if path else ["import vecheck"]
    lines.append(f"adata = vecheck.apply_remedy(adata, {name!r}, {contract}, against={stage})")
    if path:
        output_names = (f"{path.stem}.{name}{f'-{number}' if number > 1 else ''}.h5ad" for number in count(1))
        lines.append(f"adata.write_h5ad({next(output for output in output_names if not Path(output).exists())!r})")
    return "\n".join(lines)


def _get_contract_specifier(contract: Contract) -> str | None:
    """Return the name or path that loads `contract`, or None if it was built or modified in memory."""
    try:
        loaded = ContractResolver(contract.load_specifier).resolve_contract()
    except VecheckError:
        return None
    return contract.load_specifier if loaded.compute_sha256() == contract.compute_sha256() else None
