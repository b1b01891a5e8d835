"""Serve calls to veckit. This script runs in the oracle environment, which has no vecheck."""

import warnings
from pathlib import Path

import numpy as np
import veckit
from request_loop import serve_requests
from score_h5ad import _prediction


def load_matrix(path, genes, needs_coordinates):
    """Return X as veckit's loader reads it, or None if the loader raises."""
    try:
        return _prediction(Path(path), genes, need_coords=needs_coordinates, allow_reorder=False)[0]
    except Exception:
        return None


def compute_metrics(task, prediction, target, reference, seed):
    reference_option = {"wt" if task == "T3" else "reference": reference}
    metrics = veckit.score(task, prediction, target, seed=seed, **reference_option)["metrics"]
    return {name: value for name, value in metrics.items() if not name.startswith("_")}


def patch_handedness():
    """Make the principal axes right-handed, which is the correction that veckit made after 0.1.2."""
    from common import shape_metrics

    canonicalise = shape_metrics._canonicalise

    def canonicalise_right_handed(points):
        rotated, radius = canonicalise(points)
        if np.linalg.det(rotated.T @ (points - points.mean(axis=0))) < 0:
            rotated = rotated * [1, 1, -1]
        return rotated, radius

    shape_metrics._canonicalise = canonicalise_right_handed


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    patch_handedness()
    serve_requests(globals())
