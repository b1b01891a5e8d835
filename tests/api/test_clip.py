import anndata
import numpy as np
import pytest
from scipy import sparse

import vecheck


@pytest.fixture
def scorer(heart_embryo):
    return vecheck.Scorer("target.h5ad", "reference.h5ad", "contract.toml")


@pytest.mark.slow
@pytest.mark.parametrize("offset", [1e-7, 1.0])
def test_score_clip_matches_clipped_copy_and_preserves_input(scorer, offset):
    adata = anndata.read_h5ad("good.h5ad")
    x = adata.to_df().to_numpy() - np.float32(offset)
    coordinates = adata.obsm["spatial_3D"]
    expected_total = scorer.score(x.clip(0), coordinates=coordinates).total
    adata.X = sparse.csr_matrix(x)
    adata.write_h5ad("negative.h5ad")
    assert (scorer.score(adata).total, expected_total > 0) == (None, True)
    assert scorer.score(x, coordinates=coordinates, clip=True).summary_row()["total"] == expected_total
    assert [scorer.score(source, clip=True).total for source in (adata, "negative.h5ad")] == [expected_total] * 2
    assert x.min() == adata.X.min() < 0


@pytest.mark.slow
@pytest.mark.parametrize("value", [-np.inf, np.nan])
def test_score_clip_rejects_non_finite_values(scorer, value):
    adata = anndata.read_h5ad("good.h5ad")
    adata.X.data[:2] = value, -1
    assert scorer.score(adata, clip=True).verdict == "invalid"
