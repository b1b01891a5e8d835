"""Scoring in memory."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType

import anndata
import h5py
import numpy as np
import pytest
from scipy import sparse
from threadpoolctl import threadpool_info, threadpool_limits

import vecheck
from vecheck.fixtures import save
from vecheck.pipeline import validate
from vecheck.schemas import AnchorError
from vecheck.scoring import protocol


@pytest.fixture
def scorer(heart_embryo):
    return vecheck.Scorer("target.h5ad", "reference.h5ad", "contract.toml", subsample=0.5)


def score_file(file):
    return vecheck.score(file, "target.h5ad", "reference.h5ad", "contract.toml", subsample=0.5).files[0]


def make_matrix_factory(convert):
    return lambda adata: (convert(adata.X), adata.obsm["spatial_3D"])


INPUT_FACTORIES = {
    "path": lambda adata: ("case.h5ad", None),
    "anndata": lambda adata: (adata, None),
    "view": lambda adata: (anndata.concat([adata, adata], index_unique="-")[: adata.n_obs], None),
    "backed": lambda adata: (anndata.read_h5ad("case.h5ad", backed="r"), None),
    "backed_view": lambda adata: (anndata.read_h5ad("case.h5ad", backed="r")[np.arange(400)], None),
    "matrix": make_matrix_factory(lambda matrix: matrix),
    "float64_matrix": make_matrix_factory(lambda matrix: matrix.astype(np.float64)),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["csr", "csc", "dense"])
def test_scorer_total_is_identical_for_every_input_type(scorer, layout):
    expected = score_file(save(anndata.read_h5ad("good.h5ad"), Path("case.h5ad"), layout))
    totals = {}
    for name, make_input in INPUT_FACTORIES.items():
        prediction, coordinates = make_input(anndata.read_h5ad("case.h5ad"))
        totals[name] = scorer.score(prediction, coordinates=coordinates).total
    assert totals == dict.fromkeys(INPUT_FACTORIES, expected.total)


@pytest.mark.slow
def test_scorer_opens_no_file_and_does_not_mutate_input(scorer, monkeypatch):
    adata = anndata.read_h5ad("good.h5ad")
    adata.X.data[::7] = 0
    adata.X.indices[:2], adata.X.data[:2] = adata.X.indices[1::-1].copy(), adata.X.data[1::-1].copy()
    adata.obs["cell_type"] = adata.obs["cell_type"].astype(str)
    view = adata[::2]
    original_pickle = pickle.dumps(adata)
    assert scorer.score(adata, why=True).why  # remedies read the reference again
    monkeypatch.setattr("h5py.File", lambda *_, **__: pytest.fail("a file was opened"))
    assert None not in (scorer.score(adata).total, scorer.score(view).total)
    assert (pickle.dumps(adata), view.is_view) == (original_pickle, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_input", "code"),
    [
        (lambda matrix, coordinates: (matrix[:, 1:], coordinates), "values-type"),
        (lambda matrix, coordinates: (matrix, None), "coords-absent"),
        (lambda matrix, coordinates: (matrix, coordinates[:, :2]), "coords-shape"),
        (lambda matrix, coordinates: (np.where(matrix > 7, np.nan, matrix), coordinates), "values-nonfinite"),
        (lambda matrix, coordinates: (matrix - 1, coordinates), "values-negative"),
    ],
)
def test_scorer_rejects_invalid_matrix(scorer, make_input, code):
    adata = anndata.read_h5ad("good.h5ad")
    matrix, coordinates = make_input(adata.X.toarray(), adata.obsm["spatial_3D"])
    file_score = scorer.score(matrix, coordinates=coordinates)
    assert (file_score.verdict, file_score.total, code in file_score.codes) == ("invalid", None, True)


def test_scorer_reports_only_transposition_for_transposed_matrix(scorer):
    [finding] = scorer.score(anndata.read_h5ad("good.h5ad").X.T).findings
    assert "transposed" in finding.hint


def test_anchor_error_names_suspect_stage(heart_embryo):
    counts = heart_embryo.sample(100, raw=True)
    counts.X = counts.layers["raw"]
    with pytest.raises(AnchorError, match="the target is suspect"):
        vecheck.Scorer(counts, "reference.h5ad", "contract.toml", subsample=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("prediction", [None, 3, {"X": 1}])
def test_scorer_rejects_unsupported_type(scorer, prediction):
    with pytest.raises(vecheck.VecheckError):
        scorer.score(prediction)


@pytest.mark.slow
@pytest.mark.threaded
def test_scorer_threads_and_pickle_agree_after_files_are_deleted(scorer, heart_embryo):
    candidates = [heart_embryo.sample(300, 10 + index / 10) for index in range(6)]
    for name in ("target.h5ad", "reference.h5ad"):
        Path(name).unlink()
    unpickled_scorer = pickle.loads(pickle.dumps(scorer))
    with ThreadPoolExecutor(6) as pool:
        concurrent_totals = [file_score.total for file_score in pool.map(scorer.score, candidates)]
    assert concurrent_totals == [unpickled_scorer.score(candidate).total for candidate in candidates]
    assert len(set(concurrent_totals)) == 6


@pytest.mark.slow
def test_public_functions_accept_anndata(scorer):
    good, target, reference = (anndata.read_h5ad(f"{name}.h5ad") for name in ("good", "target", "reference"))
    contract = "contract.toml"
    assert vecheck.check(good, contract, genes=target, against=reference).verdict == "valid"
    assert vecheck.fix(good[:, ::-1], "fixed.h5ad", contract).report.verdict == "valid"
    assert vecheck.baseline("carry-forward", reference, "baseline.h5ad", contract).verdict == "valid"
    assert (
        vecheck.score(good, target, reference, contract, subsample=0.5).files[0].total == score_file("good.h5ad").total
    )
    from_files = vecheck.metrics("good.h5ad", "target.h5ad", "reference.h5ad", contract)
    assert vecheck.metrics(good, target, reference, contract).metrics == from_files.metrics


@pytest.mark.slow
def test_results_convert_to_dataframes(scorer):
    comparison = scorer.compare({"idle": "idle.h5ad", "mine": anndata.read_h5ad("good.h5ad")})
    frame = comparison.to_dataframe()
    assert list(frame["path"]) == ["mine", "idle"]
    assert frame[list(comparison.files[0].metrics)].sum(axis=1).tolist() == pytest.approx(frame["total"].tolist())
    assert comparison.files[1].to_dataframe()["points"].sum() == pytest.approx(comparison.files[1].total)
    assert len(vecheck.metrics("good.h5ad", "target.h5ad", "reference.h5ad", "contract.toml").to_dataframe()) == 8
    assert list(vecheck.check(anndata.read_h5ad("good.h5ad")[:, ::-1], "contract.toml").to_dataframe()["code"])


@pytest.mark.slow
def test_scorer_unchanged_equals_reference_total(scorer):
    assert scorer.score("reference.h5ad").total == scorer.unchanged == score_file("good.h5ad").unchanged != 50


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0, 0.01])
def test_scorer_warns_of_leaked_target_cells(scorer, noise):
    leaked = anndata.read_h5ad("target.h5ad")[::-2].copy()
    leaked.X = sparse.csr_matrix(leaked.X.multiply(np.random.default_rng(0).normal(1, noise, leaked.shape)))
    file_score = scorer.score(leaked)
    assert (file_score.verdict, "population-target-cells" in file_score.codes, file_score.total > 90) == (
        "suspect",
        True,
        True,
    )


@pytest.mark.slow
def test_score_skips_seed_with_unusable_anchors(heart_embryo, monkeypatch):
    evaluator_class = protocol.SeedEvaluator

    def create_evaluator(target, reference, contract, seed, *args):
        return evaluator_class(reference if seed == 1 else target, reference, contract, seed, *args)

    monkeypatch.setattr(protocol, "SeedEvaluator", create_evaluator)
    result = vecheck.score("good.h5ad", "target.h5ad", "reference.h5ad", "contract.toml", seeds=3, subsample=0.5)
    assert len(result.files[0].seed_totals) == 2
    assert result.notes[0].startswith("Warning: 1 of 3 seeds (1) were left out.")


@pytest.mark.slow
def test_anchor_error_suggests_larger_target_at_subsample_1(heart_embryo):
    with pytest.raises(AnchorError) as error_info:
        vecheck.Scorer("reference.h5ad", "reference.h5ad", "contract.toml", subsample=1)
    assert "Use a larger target" in str(error_info.value)


def test_scorer_rejects_coordinates_with_path(scorer):
    with pytest.raises(vecheck.VecheckError, match="`coordinates` applies only to a matrix"):
        scorer.score("good.h5ad", coordinates=np.zeros((400, 3)))


def test_scorer_compare_accepts_any_mapping(scorer):
    [file] = scorer.compare(MappingProxyType({"mine": "good.h5ad"})).files
    assert (file.path, file.verdict) == ("mine", "valid")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"seeds": 0}, {"seeds": 1.5}, {"subsample": 0}, {"subsample": 1.1}])
def test_scorer_rejects_invalid_sampling_options(heart_embryo, options):
    with pytest.raises(vecheck.VecheckError, match=f"^`{next(iter(options))}"):
        vecheck.Scorer("target.h5ad", "reference.h5ad", "contract.toml", **options)


def sample_with_zeroed_genes(embryo):
    adata = embryo.sample(400, 10.3)
    adata.X = adata.X.toarray() * (np.arange(adata.n_vars) < 40)
    return adata


def test_private_finding_does_not_suppress_public_finding(heart_embryo, scorer):
    adata = sample_with_zeroed_genes(heart_embryo)
    result = scorer.score(adata)
    check_report = vecheck.check(adata, "contract.toml")
    assert ("released-genes-silent" in result.private_codes, check_report.verdict) == (True, "suspect")
    message = vecheck.participant_message(result)
    assert ("is suspect" in message, "population-empty-run" in message) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("corrupted_key", ["uns", "obs", "X"])
def test_scorer_profiles_rejected_file_once_and_keeps_check_findings(heart_embryo, scorer, monkeypatch, corrupted_key):
    with h5py.File(save(sample_with_zeroed_genes(heart_embryo), Path("case.h5ad")), "r+") as file:
        file[corrupted_key].attrs["encoding-type"] = "unknown"
    expected = vecheck.check("case.h5ad", "contract.toml", against="reference.h5ad").codes
    profile_file = validate.profile_file
    profiled_paths = []
    monkeypatch.setattr(
        validate, "profile_file", lambda path, *args: profiled_paths.append(path) or profile_file(path, *args)
    )
    result = scorer.score("case.h5ad")
    assert (result.verdict, result.codes >= expected, profiled_paths) == ("invalid", True, [Path("case.h5ad")])
    assert ("released-genes-silent" in result.codes) == (corrupted_key != "X")


def test_check_against_stage_does_not_improve_verdict(heart_embryo):
    contract = vecheck.load_contract("contract.toml")
    contract.severity["population-empty-run"] = "error"
    assert (
        vecheck.check(sample_with_zeroed_genes(heart_embryo), contract, against="reference.h5ad").verdict == "invalid"
    )


@pytest.mark.slow
@pytest.mark.threaded
def test_scorer_restores_blas_thread_limits(scorer):
    with threadpool_limits(3), ThreadPoolExecutor(4) as pool:
        original_info = threadpool_info()
        list(pool.map(scorer.score, ["good.h5ad"] * 4))
        assert all(library in threadpool_info() for library in original_info)


def test_score_rejects_file_when_comparison_finding_is_error(heart_embryo):
    Path("contract.toml").write_text(Path("contract.toml").read_text() + '[severity]\nreleased-copy = "error"\n')
    file_score = score_file("reference.h5ad")
    assert (file_score.verdict, file_score.total) == ("invalid", None)
