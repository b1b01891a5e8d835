"""Serve calls to cell-eval2 and vcc-cli. This script runs in .venv-arc, which has no vecheck."""

import logging
import os
import tarfile
import warnings
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata
from request_loop import serve_requests


def read_context(prediction_path, target_path, context):
    """Return one context of both files as cell-eval2 expects them, with the controls in both, and its settings."""
    from cell_eval2 import EvalConfig

    prediction, target = (anndata.read_h5ad(path) for path in (prediction_path, target_path))
    prediction, target = (adata[adata.obs["context"] == context].copy() for adata in (prediction, target))
    prediction = anndata.concat([prediction, target[target.obs["target_gene"] == "non-targeting"]], index_unique="-")
    return prediction, target, replace(EvalConfig.from_preset("vcc2026"), pert_col="target_gene")


def compute_metrics(prediction_path, target_path, context):
    """Return the overall values by metric, and the values by (perturbation, metric)."""
    import cell_eval2

    prediction, target, config = read_context(prediction_path, target_path, context)
    table = cell_eval2.compute_metrics(prediction, target, config=config)
    overall_values = dict(cell_eval2.aggregate_metrics(table).select("metric", "mean").iter_rows())
    return overall_values, {(label, metric): value for label, metric, value in table.iter_rows()}


def compute_scaled_scores(prediction_path, target_path, context):
    """Return the scaled score by metric, with their mean under "avg_score", by way of a real bundle."""
    import cell_eval2
    from cell_eval2 import baseline, real_bundle, run

    prediction, target, config = read_context(prediction_path, target_path, context)
    labels = {"pert_col": config.pert_col, "control": config.control}
    profile = baseline.generic_response_profile(target, **labels)
    baseline_prediction = baseline.build_baseline_prediction(profile, target, **labels)
    table = cell_eval2.compute_metrics(prediction, target, config=config)
    with TemporaryDirectory() as directory:
        real_bundle.build_real_bundle(target, baseline_prediction, config=config, outdir=directory, bundle_id="test")
        scores = cell_eval2.score_metrics(
            cell_eval2.aggregate_metrics_wide(table, metrics=run.metric_output_names(config)),
            real_bundle=directory,
            user_meta=baseline.build_run_meta(config, target, prediction),
        )
    return dict(scores.select("metric", "from_replicate").drop_nulls().iter_rows())


def prepare_archive(path, output_path, contexts, cells_per_perturbation):
    """Run `vcc prep` with gene_names.csv and pert_counts.csv. Return its error message, or None if it succeeds."""
    from vcc import prep

    try:
        prep.run_prep(
            input_path=path,
            genes_path="gene_names.csv",
            perts_path="pert_counts.csv",
            output_path=output_path,
            required_contexts=tuple(contexts),
            cells_per_pert=cells_per_perturbation,
            force=True,
        )
    except prep.PrepError as error:
        return str(error)
    return None


def extract_archive(path, h5ad_path):
    """Validate the archive with vcc-cli, extract its prediction to `h5ad_path`, and return its metadata."""
    import zstandard
    from vcc import vccfile

    vccfile.validate_vcc(path)
    with tarfile.open(path) as archive, Path(h5ad_path).open("wb") as output:
        zstandard.ZstdDecompressor().copy_stream(archive.extractfile(vccfile.PRED_MEMBER), output)
    return vccfile.read_vcc_meta(path) | {"nnz": vccfile.nnz_from_vcc(path)}


if __name__ == "__main__":
    os.environ["NUMBA_DISABLE_JIT"] = "1"  # on small inputs, compilation takes longer than interpretation
    os.environ["TQDM_DISABLE"] = "1"
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    serve_requests(globals())
