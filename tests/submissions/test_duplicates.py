import json
from pathlib import Path

import numpy as np
import pytest

import vecheck
from tests.support import write_contract
from vecheck.arrays import standardize_rows
from vecheck.fixtures import Embryo, save
from vecheck.scoring.near_duplicates import (
    LANDMARK_COUNT,
    MIN_SHARED_FRACTION,
    LandmarkIndex,
    NearDuplicateDetector,
    ReleasedSketches,
    estimate_shared_fraction,
)
from vecheck.submissions import duplicates

EMBRYO = Embryo(200, density=0.3)
RELEASED_STAGE = EMBRYO.sample(500, 9.5)
TARGET = EMBRYO.sample(400, 10.5)
PREDICTION = EMBRYO.sample(400, 10.3, seed=1)


@pytest.fixture(autouse=True)
def create_inbox_and_contract():
    Path("inbox").mkdir()
    write_contract(EMBRYO.genes)


def write_upload(name, adata, cell_fraction=1.0, noise_std=0.0, log_fold_change_std=0.0, layout="csr"):
    rng = np.random.default_rng(list(name.encode()))
    adata = adata[rng.permutation(len(adata))[: round(cell_fraction * len(adata))]].copy()
    x = np.log1p(np.expm1(adata.X.toarray()) * rng.lognormal(0, log_fold_change_std, adata.n_vars))
    adata.X = type(adata.X)((x + rng.normal(0, noise_std, x.shape) * (x > 0)).clip(0).astype(np.float32))
    save(adata, Path(f"inbox/{name}.h5ad"), layout)
    return adata


def run_intake(**options):
    result = vecheck.intake("inbox", "output", "contract.toml", **options)
    return {file.path.removesuffix(".h5ad"): file for file in result.files}


def get_matches(files):
    return {name: file.similar_to.removesuffix(".h5ad") for name, file in files.items() if file.similar_to}


def make_sketches(cell_count, seed):
    return standardize_rows(np.random.default_rng(seed).normal(size=(cell_count, 32)).astype(np.float32))


@pytest.mark.slow
def test_intake_reports_copies_and_leaks_only_to_organiser(run_cli):
    write_upload("original", PREDICTION)
    write_upload("other", EMBRYO.sample(400, 10.3, seed=2))
    write_upload("shuffled", PREDICTION, layout="dense")
    write_upload("with noise", PREDICTION, noise_std=0.001, layout="csc")
    write_upload("with some rows", PREDICTION, cell_fraction=0.1)
    write_upload("z leak", TARGET, cell_fraction=0.5, noise_std=0.1)
    save(TARGET, Path("target.h5ad"))
    save(RELEASED_STAGE, Path("reference.h5ad"))
    files = run_intake(target="target.h5ad", reference="reference.h5ad", subsample=1)
    assert get_matches(files) == dict.fromkeys(("shuffled", "with noise", "with some rows"), "original")
    assert {file.shared_cells for file in files.values()} == {None, 1.0}
    leaked_fractions = {name: round(file.target_cells, 1) for name, file in files.items() if file.target_cells > 0.05}
    assert leaked_fractions == {"z leak": 1.0}
    assert files["z leak"].codes == files["shuffled"].codes == files["original"].codes
    assert "original" not in Path("output/receipts/shuffled.h5ad.txt").read_text()
    assert "100% of its cells match the target's" in " ".join(run_cli("intake inbox -o output").stdout.split())


@pytest.mark.slow
def test_intake_distinguishes_copies_from_independent_use_of_released_cells():
    for team in "ab":
        write_upload(f"{team} unchanged", RELEASED_STAGE, cell_fraction=0.9)
        write_upload(f"{team} noisy", RELEASED_STAGE, noise_std=0.01)
        modified = write_upload(f"{team} changed", RELEASED_STAGE, log_fold_change_std=0.4)
    write_upload("copy", modified, cell_fraction=0.8, noise_std=0.001)
    assert get_matches(run_intake(against=RELEASED_STAGE)) == {"copy": "b changed"}
    assert "b noisy" in get_matches(run_intake(against=[]))


@pytest.mark.slow
def test_intake_compares_only_new_uploads_with_full_history(monkeypatch):
    write_upload("a", PREDICTION)
    write_upload("b", PREDICTION, noise_std=0.001)
    run_intake()
    compared_indices = []
    find_most_similar_upload = duplicates._find_most_similar_upload

    def record_comparison(upload_index, *args):
        compared_indices.append(upload_index)
        return find_most_similar_upload(upload_index, *args)

    monkeypatch.setattr(duplicates, "_find_most_similar_upload", record_comparison)
    write_upload("a", PREDICTION, cell_fraction=0.9)
    write_upload("c", PREDICTION, cell_fraction=0.5)
    assert get_matches(run_intake()) == {"b": "a", "c": "a"}
    assert compared_indices == [2, 3]
    events = map(json.loads, Path("output/events.jsonl").read_text().splitlines())
    assert [event["path"] for event in events if event["event"] == "similar"] == ["b.h5ad", "c.h5ad"]
    assert get_matches(run_intake(copies=False)) == {}


@pytest.mark.parametrize("copied_fraction", [0.1, 0.15, 0.25, 0.5])
def test_estimate_shared_fraction_equals_copied_fraction(copied_fraction):
    earlier_sketches = make_sketches(1000, 0)
    copied_count = round(200 * copied_fraction)
    sketches = np.concatenate([earlier_sketches[:copied_count], make_sketches(200 - copied_count, 1)])
    sketches = sketches[np.random.default_rng(0).permutation(200)]
    fraction = estimate_shared_fraction(sketches, earlier_sketches, ReleasedSketches(list))
    assert fraction == pytest.approx(copied_fraction)
    assert (fraction >= MIN_SHARED_FRACTION) == (copied_fraction > 0.2)


@pytest.mark.parametrize(("overlap", "expected"), [(0.85, 0), (0.95, 0.95)])
def test_estimate_shared_fraction_counts_shifted_released_cells_only_at_high_overlap(overlap, expected):
    released_sketches = make_sketches(200, 0)
    shifted_sketches = standardize_rows(released_sketches + 0.3 * make_sketches(1, 1))
    earlier_sketches = shifted_sketches[np.random.default_rng(0).permutation(200)[: round(200 * overlap)]]
    fraction = estimate_shared_fraction(
        shifted_sketches, earlier_sketches, ReleasedSketches(lambda: [released_sketches])
    )
    assert fraction == pytest.approx(expected)


def test_landmark_index_returns_only_earlier_uploads_with_shared_cells():
    uploads = [make_sketches(1000, seed) for seed in range(300)]
    index = LandmarkIndex([sketches[:LANDMARK_COUNT] for sketches in uploads])
    candidates = [index.find_candidates(uploads[77][::20], before_index) for before_index in (77, 78, 300)]
    assert candidates == [[], [77], [77]]


def test_near_duplicate_detector_ignores_cell_type_with_one_reference_cell():
    rng = np.random.default_rng(0)
    cell_type_profile = rng.normal(size=250)
    reference_cells = rng.normal(size=(400, 250))
    reference_cells[0] += cell_type_profile
    query_cells = (0.4 * cell_type_profile + rng.normal(size=(200, 250))).astype(np.float32)
    detector = NearDuplicateDetector(reference_cells.astype(np.float32))
    assert detector.find_duplicates(query_cells).mean() < 0.2 < detector.find_possible_duplicates(query_cells).mean()
