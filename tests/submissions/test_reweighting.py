"""A change of only the weights is scored from the stored metrics."""

import json
import shutil
from pathlib import Path

import anndata
import numpy as np
import pytest

import vecheck
from tests.support import write_contract
from vecheck.fixtures import Embryo, save
from vecheck.submissions import inbox
from vecheck.submissions.isolation import LocalExecutor

EMBRYO = Embryo(60, density=0.3)
SCORING_OPTIONS = {"target": "target.h5ad", "reference": "reference.h5ad", "subsample": 1, "wait": 0}


@pytest.fixture
def read_names(monkeypatch):
    """Record the name of each upload that is passed to a worker, which is the only process that opens uploads."""
    monkeypatch.setattr(inbox, "_TIMESTAMP_GRANULARITY_SECONDS", 0)
    names = []
    run_jobs = LocalExecutor.run_jobs

    def record_jobs(executor, jobs, *args):
        names.extend(job.display_path for job in jobs)
        return run_jobs(executor, jobs, *args)

    monkeypatch.setattr(LocalExecutor, "run_jobs", record_jobs)
    return names


def save_sample(name, cell_count, stage, conditions="ab", seed=0):
    adata = EMBRYO.sample(cell_count, stage, seed=seed)
    adata.obs["condition"] = np.resize(list(conditions), cell_count)
    save(adata, Path(f"{name}.h5ad"))


def write_weights(weights, extends="T2:heart:val_extrap", scoring_toml="", name="contract"):
    metrics = vecheck.load_contract(extends).scoring.metrics
    weights = np.resize(weights, len(metrics))
    lines = (
        f'{metric_name} = {{ weight = {weight / weights.sum()}, better = "{metric.better}" }}'
        for (metric_name, metric), weight in zip(metrics.items(), weights, strict=True)
    )
    write_contract(EMBRYO.genes, extends, "\n".join(["[scoring]", scoring_toml, "[scoring.metrics]", *lines]), name)


def read_receipts(directory):
    times = {"received_at": None, "checked_at": None}
    return {path.name: json.loads(path.read_text()) | times for path in Path(directory).glob("receipts/*.json")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extends", "scoring_toml", "seeds"), [("T2:heart:val_extrap", "", 1), ("T1:val", 'group_by = ["condition"]', 3)]
)
def test_intake_applies_new_weights_exactly_without_reading_uploads(read_names, extends, scoring_toml, seeds):
    Path("inbox").mkdir()
    save_sample("target", 301, 10.5, "abd" * 100 + "c")  # the group c is too small to be scored
    save_sample("reference", 200, 9.5)
    save_sample("inbox/good", 80, 10.4, "ab", seed=1)  # it lacks the group d
    Path("inbox/text.h5ad").write_text("not HDF5")
    write_weights([1], extends, scoring_toml)
    old_total = vecheck.intake("inbox", "output", "contract.toml", seeds=seeds, **SCORING_OPTIONS).files[0].total

    write_weights([1, 7, 3], extends, scoring_toml)
    read_names.clear()
    preview = vecheck.intake("inbox", "output", "contract.toml", dry_run=True)
    result = vecheck.intake("inbox", "output", "contract.toml", pictures=False)
    assert (read_names, result.newly_checked) == ([], 0)
    assert "stored metrics were used for 2 receipts" in result.notes[-1]
    assert preview.files[0].total == result.files[0].total != pytest.approx(old_total, abs=0.01)
    vecheck.intake("inbox", "fresh", "contract.toml", seeds=seeds, **SCORING_OPTIONS)
    assert read_receipts("output") == read_receipts("fresh")


@pytest.mark.slow
def test_intake_applies_new_weights_to_former_uploads_and_rechecks_only_if_needed(read_names):
    Path("inbox").mkdir()
    save_sample("target", 300, 10.5)
    save_sample("reference", 200, 9.5)
    for seed, name in enumerate(("removed", "replaced"), 1):
        save_sample(f"inbox/{name}", 80, 10.4, seed=seed)
    save(anndata.read_h5ad("inbox/removed.h5ad")[:, ::-1], Path("inbox/reversed.h5ad"))
    write_weights([1], "T1:val")
    vecheck.intake("inbox", "output", "contract.toml", **SCORING_OPTIONS)
    old_metric_paths = set(Path("output/.state/metrics").iterdir())
    Path("inbox/removed.h5ad").unlink()
    shutil.copy("reference.h5ad", "inbox/replaced.h5ad")
    vecheck.intake("inbox", "output")
    old_rankings = {select: vecheck.rank_teams(["output"], select=select) for select in ("best", "last")}

    [metric_path] = set(Path("output/.state/metrics").iterdir()) - old_metric_paths
    metric_path.write_text("{ corrupted")
    write_weights([1, 7, 3], "T1:val", name="renamed")
    read_names.clear()
    vecheck.intake("inbox", "output", "renamed.toml")
    assert sorted(read_names) == ["replaced.h5ad", "reversed.h5ad"]  # the second one's hint names the contract's file
    assert "renamed.toml" in Path("output/receipts/reversed.h5ad.txt").read_text()
    for select, old_ranking in old_rankings.items():
        ranking = vecheck.rank_teams(["output"], select=select)
        assert ranking.excluded == ()
        old_teams = {team.team: team for team in old_ranking.teams}
        assert len(ranking.teams) == len(old_teams) == 2
        for team in ranking.teams:
            [upload], [old_upload] = team.uploads.values(), old_teams[team.team].uploads.values()
            assert (upload.sha256, upload.received_at) == (old_upload.sha256, old_upload.received_at)
        assert ranking.teams[0].total != pytest.approx(old_ranking.teams[0].total, abs=0.01)
    assert not any("weights" in note for note in vecheck.intake("inbox", "output").notes)
