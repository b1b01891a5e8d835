"""Follow the script in each hint on a library size, and measure the points that it gains."""

import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.timing import print_row, print_table_header
from tests.detection_benchmark.datasets import check_saved_sample, load_real_stage_pairs, make_pair_scorer
from vecheck.fixtures import save
from vecheck.fixtures.expression import normalize_counts
from vecheck.fixtures.model_outputs import predict_expected_counts, shift_genes_randomly, shift_in_log_space
from vecheck.fixtures.samples import Sample, StagePair

CELL_COUNT = 600
GENE_COUNT = 2000
MODELS = {
    "three times the true change, added and clipped": lambda pair: shift_in_log_space(pair, 3),
    "random shifts, clipped": lambda pair: shift_genes_randomly(pair.later, np.random.default_rng(0), 1.3),
    "expected counts near 300": lambda pair: predict_expected_counts(pair.later, 300),
    "expected counts near 1,000": lambda pair: predict_expected_counts(pair.later, 1000),
    "expected counts near 3,000": lambda pair: predict_expected_counts(pair.later, 3000),
}


def subset_pair(pair, gene_count=GENE_COUNT):
    """Keep `CELL_COUNT` random cells and the `gene_count` most variable genes, and normalize again."""
    columns = np.sort(np.argsort(-np.vstack([pair.released.x, pair.later.x]).var(axis=0))[:gene_count])

    def subset_sample(sample):
        rows = np.random.default_rng(0).permutation(len(sample.x))[:CELL_COUNT]
        counts = sample.counts[rows][:, columns]
        x = np.log1p(normalize_counts(counts)).astype(np.float32)
        return Sample(x, counts, sample.labels[rows], tuple(sample.genes[column] for column in columns))

    return StagePair(subset_sample(pair.released), subset_sample(pair.later))


def run_hint_script(sample, script):
    adata = sample.to_anndata()
    exec(script, {"adata": adata, "np": np})
    return sample.replace_x(adata.X)


def check_against_stage_file(sample, stage):
    with tempfile.TemporaryDirectory() as temp_directory:
        return check_saved_sample(sample, against=save(stage.to_anndata(), Path(temp_directory, "stage.h5ad")))


def measure_hint_gain(sample, pair, scorer):
    """Return the points that the script of the scale finding gains, or None if there is no script."""
    findings = check_against_stage_file(sample, pair.released).findings
    script = next((finding.script for finding in findings if finding.code.startswith("scale-")), "")
    return scorer.score(run_hint_script(sample, script).x).total - scorer.score(sample.x).total if script else None


def print_scale_hint_table():
    pairs = [subset_pair(pair) for pair in load_real_stage_pairs().values()]
    scorers = [make_pair_scorer(pair, seeds=1) for pair in pairs]
    print_table_header("Hints on library sizes, followed", "File", "Hints", "Points gained")
    for name, predict in MODELS.items():
        results = [measure_hint_gain(predict(pair), pair, scorer) for pair, scorer in zip(pairs, scorers, strict=True)]
        gains = sorted(gain for gain in results if gain is not None)
        print_row(name, f"{len(gains)} of {len(pairs)}", ", ".join(f"{gain:+.1f}" for gain in gains))
