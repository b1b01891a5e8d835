"""The real data sets of ../shared/real as stage pairs, and helpers that check and score a sample."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import anndata
import numpy as np

import vecheck
from tests.support import SHARED_DATA_DIRECTORY
from vecheck.fixtures import save
from vecheck.fixtures.cases import apply_random_fold_changes
from vecheck.fixtures.expression import normalize_counts
from vecheck.fixtures.samples import StagePair, convert_to_sample, make_contract_for_sample
from vecheck.schemas import AnchorError


def read_real_dataset(name):
    return anndata.read_h5ad(SHARED_DATA_DIRECTORY / f"real/{name}.h5ad")


def load_worm_pairs():
    adata = read_real_dataset("worm")
    minutes = adata.obs["stage"].to_numpy()
    masks = (minutes <= 330, (minutes > 330) & (minutes <= 450), minutes > 450)
    early, middle, late = (convert_to_sample(adata[mask]) for mask in masks)
    return {
        "worm, early to middle": StagePair(early, middle),
        "worm, middle to late": StagePair(middle, late),
        "worm, early to late": StagePair(early, late),
    }


def load_seqfish_embryos():
    adata = read_real_dataset("seqfish")
    z_coordinates = np.random.default_rng(0).normal(0, 0.02, len(adata))
    sample = convert_to_sample(adata, np.column_stack([adata.obsm["spatial"], z_coordinates]))
    return [sample.take(adata.obs["embryo"].to_numpy() == name) for name in "123"]


def load_seqfish_pairs():
    first, second, third = load_seqfish_embryos()
    return {"seqFISH, embryo 1 to 2": StagePair(first, second), "seqFISH, embryo 2 to 3": StagePair(second, third)}


def load_heart_pairs():
    adata = read_real_dataset("heart_spots")
    sample = convert_to_sample(adata, np.asarray(adata.obsm["spatial_3D"]))
    is_odd_section = np.array([int(name[0]) % 2 == 1 for name in adata.obs["section"]])
    return {"heart, odd to even sections": StagePair(sample.take(is_odd_section), sample.take(~is_odd_section))}


@cache
def load_real_stage_pairs():
    return load_worm_pairs() | load_seqfish_pairs() | load_heart_pairs()


def select_variable_panel(pair, gene_count):
    """Keep the `gene_count` most variable genes of both stages together, and normalize again."""
    columns = np.sort(np.argsort(-np.vstack([pair.released.x, pair.later.x]).var(axis=0))[:gene_count])
    return StagePair(*(select_genes(stage, columns) for stage in (pair.released, pair.later)))


def select_genes(sample, columns):
    counts = sample.counts[:, columns]
    genes = tuple(sample.genes[column] for column in columns)
    selected = replace(sample, counts=counts, genes=genes).replace_x(np.log1p(normalize_counts(counts)))
    return selected.take(counts.any(axis=1))


@cache
def load_small_panel_pairs():
    """Return the worm on panels of variable genes, where a true stage changes most, and a knockout screen."""
    pairs = {
        f"{name}, {gene_count:,} genes": select_variable_panel(pair, gene_count)
        for name, pair in load_worm_pairs().items()
        for gene_count in (500, 2000)
    }
    adata = read_real_dataset("thp1_knockouts")
    cells = convert_to_sample(adata)
    is_knockout = adata.obs["knockout"].to_numpy(bool)
    return pairs | {"THP-1, control to knockouts": StagePair(cells.take(~is_knockout), cells.take(is_knockout))}


def check_saved_sample(sample, layout="dense", **options):
    with tempfile.TemporaryDirectory() as temp_directory:
        path = save(sample.to_anndata(), Path(temp_directory, "case.h5ad"), layout)
        return vecheck.check(path, make_contract_for_sample(sample), **options)


def get_error_and_warning_codes(report):
    return {finding.code for finding in report.findings if finding.severity != "note"}


def make_pair_scorer(pair, **options):
    """Perturb the reference if it is too similar to the target for anchors (embryos of one age, or sections)."""
    contract = make_contract_for_sample(pair.later)
    with suppress(AnchorError):
        scorer = vecheck.Scorer(pair.later.to_anndata(), pair.released.to_anndata(), contract, subsample=1, **options)
        if not scorer.score(pair.released.to_anndata()).unusable_anchors:
            return scorer
    reference = apply_random_fold_changes(pair.released, np.random.default_rng(0))
    reference = reference.replace_coordinates(reference.coordinates * [0.9, 0.4, 0.6])
    return vecheck.Scorer(pair.later.to_anndata(), reference.to_anndata(), contract, subsample=1, **options)
