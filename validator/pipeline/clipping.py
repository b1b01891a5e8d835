"""Clip the negative values of a validated prediction, in a copy."""

from dataclasses import replace

import numpy as np

from vecheck.pipeline.backtest import load_anndata_copy
from vecheck.pipeline.in_memory import InMemoryDocument, to_in_memory_document
from vecheck.pipeline.validate import ValidationResult, validate_input
from vecheck.scoring.dataset import is_sparse


def clip_prediction(result: ValidationResult) -> ValidationResult:
    """Validate a copy of the input whose negative values are zero.

    Return `result` if it has no negative value, or a non-finite one that clipping would hide. A file with an error
    outside its values is not loaded either, because it may be unsafe.
    """
    scan = result.file_profile.x.scan
    if not scan or not scan.negative.count or scan.nonfinite.count:
        return result
    document = result.origin
    if not isinstance(document, InMemoryDocument):
        errors = (finding for finding in result.report.findings if finding.severity == "error")
        if not all(finding.code.startswith("values-") for finding in errors):
            return result
        document = to_in_memory_document(load_anndata_copy(document), result.contract)
    x = document.values
    clipped = x.copy().maximum(0) if is_sparse(x) else np.maximum(x, 0)  # scipy sorts its operand in place
    return validate_input(replace(document, values=clipped), result.contract, label=result.report.path)
