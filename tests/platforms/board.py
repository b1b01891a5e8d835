"""A small board whose target contains sentinel values, so that tests can detect leaks to participants."""

import re
import zipfile
from pathlib import Path

import numpy as np
from anndata import AnnData

from vecheck.fixtures import Embryo, save

EMBRYO = Embryo(120, density=0.3)
TARGET_CELL_COUNT = 1234
SENTINEL_VALUE = -7.125
# "SECRET" occurs in paths, cell names and a gene name. The rest are the cell count, half of it, and SENTINEL_VALUE.
SENTINELS = ("SECRET", "1,234", " 1234 ", " 617 ", "-7.12")
CONTRACT_TOML = """extends = "T3:gata4"
name = "Heart: 2027"
[genes]
file = "genes.txt"
[cells]
min = 1
max = 100000
"""


def make_target():
    target = EMBRYO.sample(TARGET_CELL_COUNT, knockout=1)
    target.obs_names = [f"SECRET-cell-{index}" for index in range(TARGET_CELL_COUNT)]
    return target


def make_invalid_target():
    """Add a gene that is not in the panel, with one negative value."""
    target = make_target()
    values = np.pad(target.X.toarray(), ((0, 0), (0, 1)))
    values[3, -1] = SENTINEL_VALUE
    invalid_target = AnnData(values, obs=target.obs, obsm=target.obsm)
    invalid_target.var_names = [*EMBRYO.genes, "SECRET-gene"]
    return invalid_target


def write_board(directory):
    (directory / "SECRET").mkdir()
    (directory / "SECRET/genes.txt").write_text("\n".join(EMBRYO.genes))
    (directory / "SECRET/contract.toml").write_text(CONTRACT_TOML)
    save(make_target(), directory / "SECRET/target.h5ad")
    save(make_invalid_target(), directory / "SECRET/invalid.h5ad")
    save(EMBRYO.sample(700), directory / "SECRET/reference.h5ad")
    prediction = EMBRYO.sample(300, knockout=0.6, seed=1)
    counts = prediction.copy()
    counts.X.data = np.ceil(np.expm1(counts.X.data) / 10)
    for name, adata in {"valid": prediction, "counts": counts, "reversed": prediction[:, ::-1].copy()}.items():
        save(adata, directory / f"{name}.h5ad")
    content = (directory / "valid.h5ad").read_bytes()
    entries = {"out/": b"", "out/model.h5ad": content, "__MACOSX/out/._model.h5ad": b"\0\5"}
    write_zip(directory / "valid.zip", entries)


def write_zip(path, entries, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return Path(path)


def build_ground_truth_arguments(directory, target="target"):
    secret_directory = directory / "SECRET"
    return [
        *("--target", str(secret_directory / f"{target}.h5ad")),
        *("--reference", str(secret_directory / "reference.h5ad")),
        *("-c", str(secret_directory / "contract.toml")),
        *("--subsample", "1"),
    ]


def find_sentinels(text):
    text = re.sub(r"\d\.\d{6,}", "", text)  # the digits of a score could match by chance
    return [sentinel for sentinel in SENTINELS if sentinel in text]
