import csv
import io
from itertools import combinations
from pathlib import Path

import pytest

import vecheck
from vecheck.scoring.ranking import compute_lead

SCORING_OPTIONS = "--target target.h5ad --reference reference.h5ad -c contract.toml --subsample 0.5"


@pytest.mark.slow
def test_compute_lead_is_significant_between_models_but_rarely_within_one(heart_embryo):
    scorer = vecheck.Scorer("target.h5ad", "reference.h5ad", "contract.toml", subsample=1)
    files = scorer.compare(
        [heart_embryo.sample(500, day, seed=seed) for day in (10.1, 9.7) for seed in range(1, 9)]
    ).files
    same_model_leads = [compute_lead(*pair) for model in (files[:8], files[8:]) for pair in combinations(model, 2)]
    assert sum(lead.low > 0 or lead.high < 0 for lead in same_model_leads) <= 3  # of 56
    assert all(compute_lead(better, worse).low > 0 for better, worse in zip(files[:8], files[8:], strict=True))


@pytest.mark.slow
def test_score_command_reports_lead_for_total_and_metrics(run_cli, heart_embryo):
    idle, good = run_cli(f"score idle.h5ad good.h5ad {SCORING_OPTIONS} --format json").json["files"]
    lead = idle["lead"]
    assert lead["low"] < lead["difference"] == pytest.approx(good["total"] - idle["total"])
    assert sum(metric["difference"] for metric in lead["metrics"].values()) == pytest.approx(lead["difference"])
    assert run_cli(f"score idle.h5ad good.h5ad {SCORING_OPTIONS}").stdout.split()[:3] == ["rank", "total", "verdict"]


@pytest.mark.slow
def test_score_csv_has_metric_columns_and_escapes_formulas(run_cli, heart_embryo):
    Path("good.h5ad").rename("=1+1.h5ad")
    rows = list(
        csv.DictReader(io.StringIO(run_cli(f"score idle.h5ad =1+1.h5ad {SCORING_OPTIONS} --format csv").stdout))
    )
    assert [(row["rank"], row["path"]) for row in rows] == [("1", "'=1+1.h5ad"), ("2", "idle.h5ad")]
    assert 0 < float(rows[0]["neighborhood_mmd"]) <= 25


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["txt", "json", "csv", "html"])
def test_score_command_overwrites_its_previous_output(run_cli, heart_embryo, suffix):
    for files in ("good.h5ad idle.h5ad", "good.h5ad", "good.h5ad"):
        assert run_cli(f"score {files} {SCORING_OPTIONS} -o out.{suffix}").exit_status == 0


def test_rules_command_explains_metric(run_cli):
    assert "zeros" in run_cli("rules Variogram").stdout
