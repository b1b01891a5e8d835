"""The cases of `test_remedies.py`: a file with each rule's finding, and the actions that follow its prose remedy.

Printed code and `vecheck fix` commands need no entry in `REMEDY_ACTIONS`, because the test runs them as printed.
"""

import gzip
import zipfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import anndata
import h5py
import numpy as np
import pandas as pd
from scipy import sparse

import vecheck
from vecheck.cli import main
from vecheck.fixtures import save
from vecheck.fixtures.embryo import CELL_TYPES
from vecheck.fixtures.expression import normalize_counts
from vecheck.fixtures.recipes import CORRUPTION_RECIPES
from vecheck.fixtures.samples import reconstruct_from_pca
from vecheck.fixtures.small import SMALL_CELL_COUNT, SMALL_EMBRYO, make_released_stage, make_valid_prediction

INPUT_PATH = Path("input.h5ad")
OUTPUT_PATH = Path("prediction.h5ad")  # the name that the printed code writes
CONTRACT_PATH = Path("custom.toml")
PANEL = list(SMALL_EMBRYO.genes)


class RemedyAction(NamedTuple):
    """`apply` does what `quote`, a part of the hint, says. It returns an AnnData, or writes `OUTPUT_PATH` itself."""

    quote: str
    apply: Callable[[], anndata.AnnData | None]
    min_gain: float | None = None  # in points
    remaining_codes: frozenset[str] = frozenset()  # findings that the remedy does not claim to remove


def read_input():
    return anndata.read_h5ad(INPUT_PATH)


def edit_input(quote, transform, **options):
    """Make an action whose `transform` modifies the input in place, or returns another AnnData."""

    def apply_transform():
        result = transform(adata := read_input())
        return result.copy() if isinstance(result, anndata.AnnData) else adata

    return RemedyAction(quote, apply_transform, **options)


def rerun_pipeline(quote, **options):
    """Make an action for a remedy that corrects the user's program: the recipe runs without its corrupting step."""
    return RemedyAction(quote, make_valid_prediction, **options)


def sample_whole_cells(quote, cell_count=SMALL_CELL_COUNT, **options):
    return RemedyAction(quote, lambda: SMALL_EMBRYO.sample(cell_count, seed=1), **options)


def set_counts(adata, counts):
    adata.layers["raw"] = counts.astype(np.float32)
    adata.X = np.log1p(normalize_counts(counts)).astype(np.float32)


def normalize_raw_layer(adata):
    set_counts(adata, adata.layers["raw"])


def fill_genes(adata, is_predicted):
    """Fill the other genes from the released stage, with the call that the hints name."""
    options = {"against": make_released_stage()}
    return vecheck.build_submission(adata[:, is_predicted], CONTRACT_PATH, **options)


def calibrate_input(adata):
    return vecheck.build_submission(adata, CONTRACT_PATH, against=make_released_stage(), calibrate=True)


def set_positions(adata):
    adata.obsm["spatial_3D"] = make_valid_prediction().obsm["spatial_3D"]


def delete_element(element_path):
    with h5py.File(INPUT_PATH.copy(OUTPUT_PATH), "r+") as file:
        del file[element_path]


def unzip_input():
    with zipfile.ZipFile(INPUT_PATH) as archive:
        archive.extract(OUTPUT_PATH.name)


def gunzip_input():
    OUTPUT_PATH.write_bytes(gzip.decompress(INPUT_PATH.read_bytes()))


def edit_contract(old_text, new_text):
    CONTRACT_PATH.write_text(CONTRACT_PATH.read_text().replace(old_text, new_text, 1))
    INPUT_PATH.copy(OUTPUT_PATH)


def name_other_board():
    CONTRACT_PATH.write_text('extends = "T3:gata4"\nname = "custom"\n[cells]\nmin = 1')
    INPUT_PATH.copy(OUTPUT_PATH)


def add_gene_list():
    assert main(["genes", "add", "genes.txt", "-c", str(CONTRACT_PATH)]) == 0


def store_panel():
    add_gene_list()
    INPUT_PATH.copy(OUTPUT_PATH)


def rebuild_sparse_matrix():
    adata = make_valid_prediction()
    adata.X = sparse.csr_matrix(adata.X)
    return adata


def sample_each_embryo(adata, cell_count):
    rows = adata.obs.reset_index().groupby("embryo", observed=True).sample(cell_count, replace=True, random_state=0)
    return anndata.concat([adata[rows.index]], index_unique="-", keys=["0"])


def fill_empty_cells(adata):
    is_empty = ~adata.X.any(axis=1)
    adata.X[is_empty] = make_released_stage().X[: is_empty.sum()].toarray()
    del adata.layers["raw"]


def relabel_last_cells(adata):
    adata.obs["embryo"] = pd.Categorical([*adata.obs["embryo"][:-5], *["late"] * 5])


def keep_highest_counts(adata):
    counts = adata.layers["raw"]
    set_counts(adata, counts * (np.argsort(np.argsort(-counts)) < 8))


def thin_counts(adata, probability):
    return np.random.default_rng(0).binomial(adata.layers["raw"].astype(int), probability)


def drop_cells(quote, is_dropped, **options):
    return edit_input(quote, lambda adata: adata[~np.asarray(is_dropped(adata))], **options)


def assign_column(quote, column, value):
    return edit_input(quote, lambda adata: setattr(adata, "obs", adata.obs.assign(**{column: value})))


_COPY_GENES = "from each cell's nearest released cell"
_CALIBRATE = "pass calibrate=True to vecheck.build_submission"

# Keyed by recipe name, or else by rule code. An action runs for every recipe whose hint has its quote.
REMEDY_ACTIONS = {
    "file-missing": [rerun_pipeline("Check the path")],
    "file-empty": [rerun_pipeline("repeat it")],
    "file-truncated": [rerun_pipeline("Repeat it")],
    "file-lfs-pointer": [rerun_pipeline("Fetch the data")],
    "file-html": [rerun_pipeline("download the file again")],
    "file-gzip": [RemedyAction("Unpack it with gunzip", gunzip_input)],
    "file-zip": [RemedyAction("Unzip it", unzip_input)],
    "file-h5seurat": [rerun_pipeline("SeuratDisk::Convert")],  # the converter needs R, so only its result is checked
    "file-limit": [RemedyAction("Remove what the scorer does not need", lambda: delete_element("uns/huge"))],
    "file-unwritten": [rerun_pipeline("Write every row")],
    "file-damaged": [rerun_pipeline("write it again")],
    "file-encoding": [RemedyAction("leave that element out", lambda: delete_element("uns/model"))],
    "file-encoding:obs": [rerun_pipeline("build it again")],
    "file-shape": [RemedyAction("Take a subset of the whole AnnData", lambda: make_valid_prediction()[:110].copy())],
    "file-index": [rerun_pipeline("store it as a matrix")],
    "file-sparse-structure": [RemedyAction("Build the matrix with scipy", rebuild_sparse_matrix)],
    "genes-other-board": [RemedyAction("name that board", name_other_board)],
    "genes-identifiers": [edit_input("panel's gene symbols", lambda adata: setattr(adata, "var_names", PANEL))],
    "genes-repeated": [edit_input("Keep one column", lambda adata: adata[:, ~adata.var_names.duplicated()])],
    "genes-missing": [edit_input(_COPY_GENES, lambda adata: fill_genes(adata, slice(None)))],
    "genes-mismatch": [RemedyAction("vecheck genes add", store_panel, remaining_codes=frozenset({"genes-missing"}))],
    "labels-missing": [drop_cells("drop the cells", lambda adata: ~adata.obs["cell_type"].isin(CELL_TYPES))],
    "labels-unknown": [
        RemedyAction("add = ['Somite']", lambda: edit_contract("[labels]\n", "[labels]\nadd = ['Somite']\n"))
    ],
    "labels-lineage": [
        edit_input("remove the column", lambda adata: adata.obs.pop("lineage")),
        assign_column("Use the contract's lineages", "lineage", CELL_TYPES[0]),
    ],
    "obs-absent": [assign_column("Add the column", "batch", "first")],
    "obs-missing": [drop_cells("drop the cells", lambda adata: adata.obs["batch"].isna())],
    "obs-unknown": [drop_cells("Drop cells that fit none", lambda adata: adata.obs["embryo"] == "embryo 0")],
    "obs-incomplete": [edit_input("Predict cells for every value", relabel_last_cells)],
    "cells-per-group": [edit_input("Predict that number of cells", lambda adata: sample_each_embryo(adata, 25))],
    "cells-empty-group": [edit_input("repeat control cells under their labels", fill_empty_cells)],
    "values-too-many": [edit_input("Predict fewer counts", keep_highest_counts)],
    "values-total": [edit_input("Scale those cells down", lambda adata: setattr(adata, "X", thin_counts(adata, 0.1)))],
    "values-nonfinite": [rerun_pipeline("Find where these values come from")],
    "values-extreme": [
        rerun_pipeline("Look at what the model does"),
        drop_cells("leave those cells out", lambda adata: adata.X.max(axis=1) > 100, min_gain=2),
    ],
    "scale-binary": [edit_input("Go back to the counts", normalize_raw_layer, min_gain=2)],
    "scale-centred": [rerun_pipeline("Submit the values from before")],
    "scale-unit-variance": [rerun_pipeline("Submit the values from before", min_gain=2)],
    "scale-rescaled-log": [rerun_pipeline("Remove the normalisation that follows the log", min_gain=2)],
    "scale-mixed": [
        edit_input("correct it there", normalize_raw_layer),
        edit_input("See where those cells come from", normalize_raw_layer),
    ],
    "scale-total": [edit_input("Look for these in your pipeline", normalize_raw_layer, min_gain=2)],
    **{
        f"scale-{name}": [edit_input("correct it there", normalize_raw_layer, min_gain=2)]
        for name in ("counts", "unlogged", "log-base", "double-log", "unnormalised")
    },
    "raw-absent": [rerun_pipeline("Store the counts that X was made from")],
    "raw-unrelated": [edit_input("Build it again", lambda adata: set_counts(adata, adata.layers["raw"][::-1]))],
    "coords-nonfinite": [
        edit_input("Give those cells a position", set_positions),
        drop_cells("or drop them", lambda adata: ~np.isfinite(adata.obsm["spatial_3D"].astype("f4")).all(axis=1)),
    ],
    "coords-degenerate": [
        edit_input("Predict all three axes", set_positions, min_gain=2),
        edit_input("Give each cell its own position", set_positions, min_gain=2),
    ],
    "population-collapsed": [sample_whole_cells("Draw cells from the model", min_gain=2)],
    "population-variance": [sample_whole_cells("Draw cells from the model", min_gain=2)],
    "population-empty-run": [rerun_pipeline("Write the file again")],
    "population-constant": [edit_input(_COPY_GENES, lambda adata: fill_genes(adata, np.ptp(adata.X, axis=0) > 0))],
    "released-genes-moved": [
        edit_input(
            "Select the columns by name",
            lambda adata: anndata.AnnData(adata.X, adata.obs, pd.DataFrame(index=np.roll(PANEL, 1)), obsm=adata.obsm)[
                :, PANEL
            ],
            min_gain=2,
        )
    ],
    "released-genes-silent": [edit_input(_COPY_GENES, lambda adata: fill_genes(adata, adata.X.any(axis=0)))],
    "released-genes-detached": [sample_whole_cells("Take all the genes of a row from one cell", 1000)],
    "released-genes-detached:filled": [edit_input(_COPY_GENES, lambda adata: fill_genes(adata, slice(100)))],
    "released-co-expression": [sample_whole_cells("Draw whole cells", 1000, min_gain=2)],
    "released-types": [sample_whole_cells("drawn at random from all types", min_gain=2)],
    "released-spread": [edit_input(_CALIBRATE, calibrate_input, min_gain=2)],
    "released-zeros": [edit_input("subtract it", lambda adata: setattr(adata, "X", adata.X - adata.X.min()))],
    "released-zeros:decoder": [edit_input(_CALIBRATE, calibrate_input, min_gain=2)],
    "released-size": [
        edit_input("Undo any scaling", lambda adata: adata.obsm.update(spatial_3D=adata.obsm["spatial_3D"] * 1000))
    ],
    "released-coverage": [sample_whole_cells("Draw cells at random from the whole tissue", min_gain=2)],
    "released-positions": [edit_input("in the same row as its expression", set_positions, min_gain=2)],
    "released-repeats": [sample_whole_cells("Draw new cells for each batch")],
    "released-values": [edit_input("Find the step that rounds, clips or rescales", normalize_raw_layer)],
    "released-values:interpolated": [edit_input(_CALIBRATE, calibrate_input, min_gain=2)],
    "released-values:placeholder": [edit_input("or leave them zero", normalize_raw_layer, min_gain=2)],
    "released-library-size": [edit_input("normalise each cell last", normalize_raw_layer)],
    "released-library-size:scaled": [rerun_pipeline("correct it there", min_gain=2)],
    "released-cells": [rerun_pipeline("Find where these cells come from")],
    "released-depth": [rerun_pipeline("Draw counts at the library sizes of the released stage", min_gain=2)],
    "released-geometry": [edit_input("Give all cells in one frame", set_positions, min_gain=2)],
}


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(save(make_valid_prediction(), Path("packed.h5ad")), OUTPUT_PATH.name)


def write_10x(path):
    adata = make_valid_prediction()
    x, gene_names = sparse.csr_matrix(adata.X), np.array(PANEL, "S")
    arrays = {"data": x.data, "indices": x.indices, "indptr": x.indptr, "shape": x.shape[::-1]}
    arrays |= {"barcodes": np.array(adata.obs_names, "S"), "features/name": gene_names, "features/id": gene_names}
    arrays |= {"features/feature_type": [b"Gene Expression"] * len(PANEL), "features/genome": [b"mm10"] * len(PANEL)}
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[f"matrix/{name}"] = array


def write_loom(path):
    adata = make_valid_prediction()
    with h5py.File(path, "w") as file:
        file.update({"matrix": adata.X.T, "row_attrs/Gene": PANEL, "col_attrs/CellID": list(adata.obs_names)})


def write_h5mu(path):
    with h5py.File(path, "w") as file:
        anndata.io.write_elem(file, "mod", {"rna": (adata := make_valid_prediction())})
        anndata.io.write_elem(file, "obs", adata.obs[[]])
        anndata.io.write_elem(file, "var", adata.var[[]])


def write_interpolated_cells(path):
    adata = make_valid_prediction()
    order = np.argsort(adata.obs["cell_type"].to_numpy(), kind="stable")
    adata.X = 0.7 * adata.X + 0.3 * adata.X[np.roll(order, 1)[np.argsort(order)]]
    save(adata, path)


def write_scaled_genes(path):
    adata = make_valid_prediction()
    adata.X = adata.X * np.random.default_rng(0).uniform(0.3, 1, adata.n_vars).astype(np.float32)
    save(adata, path)


def write_placeholder_values(path):
    adata = make_valid_prediction()
    x = adata.X
    adata.X = np.where((x == 0) & (np.random.default_rng(0).random(x.shape) < 0.1), np.float32(1), x)
    save(adata, path)


def write_decoder_output(path):
    adata = SMALL_EMBRYO.sample(SMALL_CELL_COUNT)
    adata.X = reconstruct_from_pca(adata.X.toarray(), 60)
    save(adata, path)


def write_randomly_filled_genes(path):
    adata = SMALL_EMBRYO.sample(1000)
    adata.X = adata.X.toarray()
    adata.X[:, 100:] = make_released_stage().X.toarray()[np.random.default_rng(0).integers(600, size=1000), 100:]
    save(adata, path)


_EXPRESSION_ONLY = {"coordinates": {"required": False}, "labels": {"required": False}}  # these formats have neither
# The recipes of these formats write only a signature, but a remedy needs a complete file.
_COMPLETE_FILE_WRITERS = {
    "file-zip": (write_zip, {}),
    "file-zarr": (lambda path: make_valid_prediction().write_zarr(path), {}),
    "file-10x": (write_10x, _EXPRESSION_ONLY),
    "file-loom": (write_loom, _EXPRESSION_ONLY),
    "file-h5mu": (write_h5mu, {}),
}
_OUTLIER_RECIPE = "values-extreme:28 values of a million"  # its remedy drops 28 of the 120 cells
CONVERTER_MODULES = {"file-10x": "scanpy", "file-h5mu": "mudata"}
REMEDY_RECIPES = (
    CORRUPTION_RECIPES
    | {
        name: replace(CORRUPTION_RECIPES[name], write_file=write_file, contract_overrides=overrides)
        for name, (write_file, overrides) in _COMPLETE_FILE_WRITERS.items()
    }
    | {_OUTLIER_RECIPE: replace(CORRUPTION_RECIPES[_OUTLIER_RECIPE], contract_overrides={"cells": {"min": 50}})}
    | {
        name: replace(CORRUPTION_RECIPES[name.partition(":")[0]], write_file=write_file)
        for name, write_file in {
            "released-zeros:decoder": write_decoder_output,
            "released-values:interpolated": write_interpolated_cells,
            "released-values:placeholder": write_placeholder_values,
            "released-library-size:scaled": write_scaled_genes,
            "released-genes-detached:filled": write_randomly_filled_genes,
        }.items()
    }
)
