"""Generate benchmark inputs by name: `python -m tests.benchmarks.inputs PANEL-CELLS-STAGE-VARIANT...`."""

import shutil
import sys
from functools import lru_cache

import h5py
import numpy as np
from scipy import sparse

from tests.benchmarks.timing import DATA_DIRECTORY
from vecheck.fileio.outputs import replace_file_atomically
from vecheck.fixtures import Embryo, save
from vecheck.fixtures.expression import VALID_EXPRESSION_TRANSFORMS
from vecheck.fixtures.recipes import replace_dataset
from vecheck.schemas import Genes

EMBRYOS = {"T1": Embryo(32285), "T2": Embryo.for_board("T2:heart:val_extrap")}
STAGE_DAYS = {"pred": 10.2, "target": 10.5, "ref": 9.5}


@lru_cache(1)
def sample_stage(panel, cell_count, stage):
    return EMBRYOS[panel].sample(cell_count, stage=STAGE_DAYS[stage], raw=cell_count < 6000)


def make_storage_writer(layout, dtype="f4", **dataset_options):
    """Return a writer that stores X with h5py's `dataset_options`. `chunks="single"` makes one chunk per dataset."""

    def write_file(adata, path):
        with h5py.File(save(adata, path, layout), "r+") as file:
            for name in ["X"] if layout == "dense" else ["X/data", "X/indices"]:
                values = file[name][()]
                overrides = {"chunks": values.shape} if dataset_options.get("chunks") == "single" else {}
                values = values if name == "X/indices" else values.astype(dtype)
                replace_dataset(file, name, values, **dataset_options | overrides)

    return write_file


def make_mutating_writer(mutate, layout=None):
    def write_file(adata, path):
        mutate(adata)
        save(adata, path, layout)

    return write_file


def make_transforming_writer(transform_x, layout=None):
    def replace_x(adata):
        x = adata.X
        adata.X = None
        adata.X = transform_x(x)

    return make_mutating_writer(replace_x, layout)


def make_valid_transform_writer(transform_name, layout=None):
    transform = VALID_EXPRESSION_TRANSFORMS[transform_name]
    return make_transforming_writer(
        lambda x: transform(x.toarray(), None, np.random.default_rng(0)).astype("f4"), layout
    )


def shuffle_entries(adata, repeat_count):
    """Split each CSR entry into `repeat_count` duplicates, and shuffle the entries within each row."""
    x = adata.X
    rows = np.repeat(np.arange(x.shape[0]), repeat_count * np.diff(x.indptr))
    order = np.argsort(rows + np.random.default_rng(0).random(len(rows)))
    data, indices = (np.repeat(array, repeat_count)[order] for array in (x.data / repeat_count, x.indices))
    adata.X = sparse.csr_matrix((data, indices, x.indptr * repeat_count), x.shape)


def rename_genes(adata):
    adata.var_names = [f"other{index}" for index in range(adata.n_vars)]


def add_uns_entries(adata):
    adata.uns.update({f"key{index}": [1.5, "text", np.arange(20)][index % 3] for index in range(3000)})


def assign_many_labels(adata):
    adata.obs["cell_type"] = [f"type {index % 100_000}" for index in range(adata.n_obs)]
    adata.obs["cell_type"] = adata.obs["cell_type"].astype("category")


VARIANT_WRITERS = {
    "float64": make_storage_writer("dense", "f8"),
    "lzf": make_storage_writer("csr", compression="lzf"),
    "shuffle": make_storage_writer("csr", compression="gzip", shuffle=True),
    "tiny": make_storage_writer("csr", chunks=(256,)),
    "tinygzip": make_storage_writer("csr", chunks=(256,), compression="gzip"),
    "huge": make_storage_writer("dense", chunks="single", compression="gzip"),
    "hugecsr": make_storage_writer("csr", chunks="single", compression="gzip"),
    "unsorted": make_mutating_writer(lambda adata: shuffle_entries(adata, 1)),
    "repeated": make_mutating_writer(lambda adata: shuffle_entries(adata, 2)),
    "filled": make_valid_transform_writer("every value shifted", "csr"),
    "noisy": make_valid_transform_writer("5% noise", "csc"),
    "noisydense": make_valid_transform_writer("noise on every value, clipped"),
    "negative": make_transforming_writer(lambda x: -x, "csc"),
    "log2": make_transforming_writer(lambda x: x / np.float32(np.log(2)), "csc"),
    "counts": make_transforming_writer(lambda x: (x.expm1() * 1.3).ceil(), "csc"),
    "names": make_mutating_writer(rename_genes),
    "reversed": lambda adata, path: save(adata[:, ::-1], path),
    "uns": make_mutating_writer(add_uns_entries),
    "labels": make_mutating_writer(assign_many_labels),
    "raw": lambda adata, path: save(adata, path, "csr"),
}


def write_inbox(directory, submission_count=200):
    """Write submissions in the size range of the 500-gene boards. Every tenth is truncated."""
    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    stage = sample_stage("T2", 25179, "pred")
    for index in range(submission_count):
        rows = rng.choice(stage.n_obs, int(1000 * 25.179 ** rng.random()), replace=False)
        path = save(stage[rows], directory / f"team{index:03}.h5ad", ("csr", "dense", "csc", "csr+gzip")[index % 4])
        if index % 10 == 9:
            with path.open("r+b") as file:
                file.truncate(path.stat().st_size // 2)


def write_input(name):
    """Write the input `name`. Its variant is a key of `VARIANT_WRITERS`, or a layout."""
    if name == "inbox":
        write_inbox(DATA_DIRECTORY / "inbox.part")
        shutil.move(DATA_DIRECTORY / "inbox.part", DATA_DIRECTORY / "inbox.h5ad")
        return
    panel, cell_count, stage, variant = name.split("-")
    adata = sample_stage(panel, int(cell_count), stage).copy()
    if variant != "raw":
        adata.layers.pop("raw", None)
    with replace_file_atomically(DATA_DIRECTORY / f"{name}.h5ad") as path:
        if variant in VARIANT_WRITERS:
            VARIANT_WRITERS[variant](adata, path)
        else:
            save(adata, path, variant)


def write_contracts():
    """Write contracts that extend the built-in boards, with a synthetic T1 panel and relaxed size limits."""
    for panel, board in (("T1", "T1"), ("T2", "T2:heart:val_extrap"), ("T3", "T3:gata4")):
        gene_names = EMBRYOS.get(panel, EMBRYOS["T2"]).genes
        (DATA_DIRECTORY / f"{panel}.txt").write_text("\n".join(gene_names))
        genes = "".join(f"{key} = {value!r}\n" for key, value in Genes.from_names(gene_names).model_dump().items())
        limits = "[cells]\nmin = 1\nmax = 2000000\n[limits]\nfile_bytes = 8000000000\n"
        contract_toml = f'extends = "{board}"\nname = "{panel}"\n{limits}[genes]\n{genes}'
        (DATA_DIRECTORY / f"{panel}.toml").write_text(contract_toml)


if __name__ == "__main__":
    write_contracts()
    for input_name in sys.argv[1:]:
        write_input(input_name)
