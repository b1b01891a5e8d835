import logging

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import vecheck
from vecheck import VecheckError, build_submission
from vecheck.fixtures.small import SMALL_EMBRYO, make_released_stage, make_small_contract, make_valid_prediction
from vecheck.schemas.contract import GroupRange

CONTRACT = make_small_contract()
CELLS = make_valid_prediction()
COUNTS = CELLS.layers["raw"]
GENES = list(CELLS.var_names)
LABELS = list(CELLS.obs["cell_type"])
POSITIONS = CELLS.obsm["spatial_3D"]
RELEASED = make_released_stage()
RELEASED_SAMPLE = RELEASED[::5].copy()


class Tensor:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


def build_from_matrix(x, contract=CONTRACT, **options):
    return build_submission(x, contract, **{"gene_names": GENES, "coordinates": POSITIONS, "labels": LABELS} | options)


def get_dense_x(adata):
    return adata.to_df().to_numpy()


def get_changes(adata):
    return " ".join(adata.uns["vecheck"]["changes"])


def replace_first_value(x, value):
    x = x.astype(np.float64)
    x[0, np.flatnonzero(x[0] == 0)[0]] = value
    return x


def log_normalize(counts, library_size=1e4):
    return np.log1p(library_size * counts / counts.sum(axis=1, keepdims=True))


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        Tensor,
        lambda x: x.astype(np.uint16),
        sparse.csr_matrix,
        sparse.csc_array,
        lambda x: sparse.coo_array(x.astype(np.int64)),
        lambda x: pd.DataFrame(x).convert_dtypes(),
        anndata.AnnData,
    ],
)
def test_build_submission_orders_and_normalizes_any_matrix_type(convert):
    adata = build_from_matrix(convert(COUNTS[:, ::-1].copy()), gene_names=GENES[::-1], values="counts")
    assert list(adata.var_names) == GENES
    assert adata.X.dtype == np.float32
    np.testing.assert_allclose(get_dense_x(adata), CELLS.X, rtol=1e-5)


def test_build_submission_writes_portable_file_with_no_findings():
    build_submission(CELLS, CONTRACT).write_h5ad("prediction.h5ad")
    assert vecheck.check("prediction.h5ad", CONTRACT).findings == ()
    written = anndata.read_h5ad("prediction.h5ad")
    assert (list(written.obs["celltype"]), list(written.obs_names)) == (LABELS, list(CELLS.obs_names))
    np.testing.assert_array_equal(written.X, CELLS.X)
    np.testing.assert_array_equal(written.obsm["spatial_3D"], POSITIONS)


@pytest.mark.parametrize("convert", [np.copy, sparse.csr_array])
def test_build_submission_clips_rounding_without_modifying_input(convert, caplog):
    original = replace_first_value(CELLS.X, -1e-7).astype(np.float32)
    x = convert(original)
    with caplog.at_level(logging.WARNING, "vecheck"):
        adata = build_from_matrix(x)
    assert (
        caplog.messages == adata.uns["vecheck"]["changes"] == ["Set 1 negative value to zero. The lowest was -1e-07."]
    )
    np.testing.assert_array_equal(get_dense_x(adata), CELLS.X)
    np.testing.assert_array_equal(sparse.csr_array(x).toarray(), original)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("convert", [np.copy, sparse.csr_array])
def test_build_submission_keeps_empty_cell_at_zero(convert):
    counts = COUNTS * (np.arange(len(COUNTS)) > 0)[:, None]
    x = get_dense_x(build_from_matrix(convert(counts), values="counts"))
    assert not x[0].any()
    np.testing.assert_allclose(x[1:], CELLS.X[1:], rtol=1e-5)


@pytest.mark.parametrize(("cell_count", "expected_count", "expected_text"), [(600, 150, "Drew"), (70, 100, "Repeated")])
def test_build_submission_samples_cells_with_their_annotations(cell_count, expected_count, expected_text):
    cells = SMALL_EMBRYO.sample(cell_count)
    adata = build_submission(cells, CONTRACT)
    source = cells[[name.partition("-")[0] for name in adata.obs_names]]
    assert (adata.n_obs, adata.obs_names.is_unique) == (expected_count, True)
    assert len(set(source.obs_names)) == min(cell_count, expected_count)
    assert expected_text in get_changes(adata)
    assert list(adata.obs["cell_type"]) == list(source.obs["cell_type"])
    np.testing.assert_array_equal(get_dense_x(adata), source.X.toarray())
    np.testing.assert_array_equal(adata.obsm["spatial_3D"], source.obsm["spatial_3D"])


def test_build_submission_samples_reproducibly_by_seed():
    first, second, third = (list(build_submission(RELEASED, CONTRACT, seed=seed).obs_names) for seed in (1, 1, 2))
    assert first == second != third


def test_build_submission_samples_each_group():
    contract = make_small_contract(cells={"per": GroupRange(by=("condition",), min=50, max=60)})
    adata = build_from_matrix(CELLS.X, contract, labels={"cell_type": LABELS, "condition": ["a"] * 80 + ["b"] * 40})
    assert adata.obs["condition"].value_counts().to_dict() == {"a": 60, "b": 50}


def test_build_submission_aligns_pandas_arguments_by_cell_name():
    positions = pd.DataFrame(POSITIONS, CELLS.obs_names)[::-1]
    adata = build_submission(CELLS.to_df(), CONTRACT, coordinates=positions, labels=CELLS.obs["cell_type"][::-1])
    assert list(adata.obs["cell_type"]) == LABELS
    np.testing.assert_array_equal(adata.obsm["spatial_3D"], POSITIONS)


@pytest.mark.parametrize("values", ["counts", "log1p"])
def test_build_submission_normalizes_over_panel_after_dropping_genes(values):
    counts = np.hstack([COUNTS, COUNTS[::-1, :100]])
    gene_names = [*(name.upper().encode() for name in GENES), *(f"Other{index}" for index in range(100))]
    adata = build_from_matrix(
        counts if values == "counts" else log_normalize(counts), gene_names=gene_names, values=values
    )
    assert "Dropped 100 genes" in get_changes(adata)
    assert "Respelled 200 genes" in get_changes(adata)
    np.testing.assert_allclose(adata.X, CELLS.X, rtol=1e-5)


def test_build_submission_rescales_other_library_size():
    adata = build_from_matrix(log_normalize(COUNTS, 1e6))
    assert "Scaled each cell from a library size of" in get_changes(adata)
    np.testing.assert_allclose(adata.X, CELLS.X, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "values"),
    [(np.copy, "log1p"), (lambda x: log_normalize(np.expm1(x)), "log1p"), (lambda x: np.expm1(x) / 7, "counts")],
    ids=["normalized over panel", "normalized over subset", "linear"],
)
def test_build_submission_fills_genes_from_nearest_released_cell(transform, values):
    subset = RELEASED_SAMPLE[:, ::-2].copy()
    subset.X = transform(subset.X.toarray())
    adata = build_submission(subset, CONTRACT, values=values, against=RELEASED)
    assert "Filled 100 of 200 genes" in get_changes(adata)
    np.testing.assert_allclose(get_dense_x(adata), RELEASED_SAMPLE.X.toarray(), rtol=1e-4)


def test_build_submission_keeps_and_fills_counts_for_counts_contract():
    contract = make_small_contract(expression={"values": "counts"})
    np.testing.assert_array_equal(build_from_matrix(COUNTS, contract, values="counts").X, COUNTS)
    stage = anndata.AnnData(COUNTS, CELLS.obs, CELLS.var, obsm=dict(CELLS.obsm))
    filled = build_submission(stage[:, :150], contract, values="counts", against=stage)
    np.testing.assert_array_equal(get_dense_x(filled), COUNTS)
    with pytest.raises(VecheckError, match="takes counts"):
        build_submission(CELLS, contract)


def test_build_submission_stores_required_raw_layer():
    contract = make_small_contract(raw={"required": True})
    for adata in (build_submission(CELLS[:, ::-1], contract), build_from_matrix(COUNTS, contract, values="counts")):
        np.testing.assert_array_equal(adata.layers["raw"], COUNTS)


def test_build_submission_takes_panel_names_from_input_or_stage():
    contract = make_small_contract(genes={"names": None})
    assert list(build_submission(CELLS, contract).var_names) == GENES
    assert list(build_submission(CELLS[:, ::-1], contract, against=RELEASED).var_names) == GENES
    with pytest.raises(VecheckError, match="vecheck genes add"):
        build_submission(CELLS[:, ::-1], contract)


def test_build_submission_warns_about_suspect_result():
    with pytest.warns(UserWarning, match="released-genes-moved"):
        adata = build_from_matrix(CELLS.X[:, ::-1], gene_names=None, against=RELEASED)
    assert adata.uns["vecheck"]["verdict"] == "suspect"


@pytest.mark.parametrize(
    ("x", "options", "expected_message"),
    [
        ("cells.h5ad", {}, "anndata.read_h5ad"),
        (CELLS.X[0], {}, r"shape \(200,\)"),
        (CELLS.X[:0], {}, "non-empty"),
        (CELLS.to_df().assign(name="a"), {}, "cannot be converted"),
        (CELLS.X.T, {}, "transposed"),
        (CELLS.X[:, :50], {"gene_names": None}, "50 unnamed columns"),
        (CELLS.X[:, :50], {"gene_names": GENES[:50]}, "lacks 150 genes.*`against`"),
        (CELLS.X, {"gene_names": set(GENES)}, "in column order"),
        (CELLS.X, {"gene_names": [GENES[1], *GENES[1:]]}, "several columns for 'Gene1'"),
        (CELLS.X, {"gene_names": [f"ENSMUSG{index:011}" for index in range(200)]}, "Ensembl"),
        (CELLS.to_df(), {"gene_names": GENES[::-1]}, "Column 0 is 'Gene0' in `x`"),
        (replace_first_value(CELLS.X, np.nan), {}, "1 value of NaN"),
        (replace_first_value(CELLS.X, 1e300), {}, "1 value of NaN or infinity"),
        (replace_first_value(CELLS.X, -2), {}, "more than rounding"),
        ((CELLS.X - CELLS.X.mean(axis=0)) / 100, {}, "z-scores"),
        (COUNTS, {}, 'values="counts"'),
        (CELLS.X / np.log(2), {}, "scale-log-base"),
        (CELLS.X[:, :150] / np.log(2), {"gene_names": GENES[:150], "against": RELEASED}, "scale-log-base"),
        (CELLS.X, {"values": "counts"}, "already log-normalised"),
        (CELLS.X, {"values": "raw"}, "`values` must be"),
        (CELLS.X, {"seed": -1}, "`seed`"),
        (CELLS.X, {"coordinates": None}, "Pass `coordinates`"),
        (CELLS.X, {"coordinates": POSITIONS[:, :2]}, r"shape \(120, 3\)"),
        (CELLS.X, {"coordinates": POSITIONS * np.nan}, "coords-nonfinite"),
        (CELLS.X, {"labels": None}, "Pass `labels`"),
        (CELLS.X, {"labels": "Blood"}, "one label per cell"),
        (CELLS.X, {"labels": LABELS[1:]}, "`labels` has 119 entries"),
        (CELLS.X, {"labels": [None, *LABELS[1:]]}, "labels-missing"),
    ],
)
def test_build_submission_rejects_wrong_or_ambiguous_input(x, options, expected_message):
    with pytest.raises(VecheckError, match=expected_message):
        build_from_matrix(x, **options)
