"""veckit's logistic regression, fitted with scipy: importing scikit-learn's takes longer than all the metrics."""

from typing import NamedTuple

import numpy as np

from vecheck.arrays import Float32Array, Float64Array, IndexArray
from vecheck.scoring.dataset import ExpressionMatrix
from vecheck.scoring.linalg import PartitionedMatrix
from vecheck.threads import import_module_with_lock

# scikit-learn's settings. veckit also stops after 300 iterations, whether or not the fit has converged.
_LBFGS_OPTIONS = {"maxiter": 300, "maxls": 50, "gtol": 1e-4, "ftol": 64 * np.finfo(float).eps}


class LogisticClassifier(NamedTuple):
    """A fitted multinomial logistic regression."""

    weights: Float32Array  # classes × genes
    intercepts: Float64Array

    def predict_log_probabilities(self, x: ExpressionMatrix) -> Float64Array:
        """Return the log-probabilities, cells × classes."""
        return _compute_log_softmax(x @ self.weights.T + self.intercepts)


def _compute_log_softmax(logits: Float64Array) -> Float64Array:
    logits = logits - logits.max(axis=1, keepdims=True)
    log_probabilities: Float64Array = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return log_probabilities


def fit_logistic_classifier(
    matrix: PartitionedMatrix, class_indices: IndexArray, gene_scales: Float64Array
) -> LogisticClassifier:
    """Fit with an L2 penalty (C = 1) on the genes multiplied by `gene_scales`. The result takes unscaled genes."""
    cell_count = len(class_indices)
    class_count = int(class_indices.max()) + 1
    one_hot = class_indices[:, None] == np.arange(class_count)
    # For two classes scikit-learn fits a single row of weights, which doubles the effective penalty.
    penalty = 2 if class_count == 2 else 1

    def build_classifier(parameters: Float64Array) -> LogisticClassifier:
        weights = parameters[class_count:].reshape(class_count, -1) * gene_scales
        return LogisticClassifier(weights.astype(np.float32), parameters[:class_count])

    def compute_loss_and_gradient(parameters: Float64Array) -> tuple[float, Float64Array]:
        classifier = build_classifier(parameters)
        weights = parameters[class_count:]
        log_probabilities = _compute_log_softmax(matrix.multiply_vectors(classifier.weights.T) + classifier.intercepts)
        residuals = np.exp(log_probabilities) - one_hot
        data_gradient = (matrix.multiply_transposed(residuals.astype(np.float32)).T * gene_scales).ravel()
        gradient = np.concatenate([residuals.sum(axis=0), data_gradient + penalty * weights])
        loss = penalty * float(weights @ weights) / 2 - log_probabilities[one_hot].sum()
        return loss / cell_count, gradient / cell_count

    initial_parameters = np.zeros(class_count * (1 + matrix.shape[1]))
    solution = import_module_with_lock("scipy.optimize").minimize(
        compute_loss_and_gradient, initial_parameters, method="L-BFGS-B", jac=True, options=_LBFGS_OPTIONS
    )
    return build_classifier(solution.x)
