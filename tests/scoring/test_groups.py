import csv
import io
import pickle
from pathlib import Path

import anndata
import numpy as np
import pytest

import vecheck
from tests.support import SHARED_DATA_DIRECTORY, get_finding, requires_shared_data, write_contract
from vecheck.fixtures import Embryo
from vecheck.platforms.bundle import write_bundle
from vecheck.platforms.evaluate import score_upload
from vecheck.schemas import FileScore, read_contract
from vecheck.scoring.groups import ScoredGroup, aggregate_group_scores

EMBRYO = Embryo(60, density=0.3)
SCORING_INPUTS = ("target.h5ad", "reference.h5ad", "contract.toml")
SCORING_OPTIONS = "--target target.h5ad --reference reference.h5ad -c contract.toml"
PER_CONDITION_TOML = '[cells.per]\nby = ["condition"]'
DAYS = {"early": 8.5, "<late>": 10.5}


def sample_conditions(days, cell_count, seed=0):
    """Return `cell_count` cells for each condition of `days`, with interleaved rows."""
    parts = {name: EMBRYO.sample(cell_count, day, seed=seed) for name, day in days.items()}
    adata = anndata.concat(parts, label="condition", index_unique="-")
    return adata[np.random.default_rng(seed).permutation(len(adata))].copy()


def select_condition(adata, name):
    return adata[adata.obs["condition"] == name].copy()


@pytest.fixture(autouse=True)
def grouped_board():
    write_contract(EMBRYO.genes, extra_toml=PER_CONDITION_TOML)
    write_contract(EMBRYO.genes, name="pooled")
    sample_conditions(DAYS, 300).write_h5ad("target.h5ad")
    EMBRYO.sample(300, 9.5).write_h5ad("reference.h5ad")
    prediction = sample_conditions(DAYS, 150, seed=1)
    prediction.write_h5ad("good.h5ad")
    prediction.obs["condition"] = prediction.obs["condition"].cat.rename_categories(list(DAYS)[::-1])
    prediction.write_h5ad("swapped.h5ad")


@pytest.fixture
def scorer():
    return vecheck.Scorer(*SCORING_INPUTS)


@pytest.mark.slow
def test_scorer_penalizes_swapped_conditions(scorer):
    good, swapped = pickle.loads(pickle.dumps(scorer)).compare(["good.h5ad", "swapped.h5ad"]).files
    assert (good.total > 80, swapped.total < 50, swapped.lead.low > 0) == (True, True, True)
    assert [group.group for group in good.groups] == ["<late>", "early"]
    assert good.total == pytest.approx(np.mean([group.total for group in good.groups]))
    assert good.total == pytest.approx(sum(metric.points for metric in good.metrics.values()))
    assert scorer.unchanged == pytest.approx(50)


@pytest.mark.slow
@pytest.mark.parametrize("subsample", ["auto", 0.5])
def test_group_score_equals_score_of_its_cells_with_its_reference(subsample):
    target, prediction = map(anndata.read_h5ad, ("target.h5ad", "good.h5ad"))
    reference = sample_conditions({"early": 9.2, "other": 9.8}, 200, seed=2)
    file_score = vecheck.Scorer(target, reference, "contract.toml", subsample=subsample).score(prediction)
    for group, group_reference in zip(
        file_score.groups, (reference, select_condition(reference, "early")), strict=True
    ):
        scorer = vecheck.Scorer(
            select_condition(target, group.group), group_reference, "pooled.toml", subsample=subsample
        )
        assert group.metrics == scorer.score(select_condition(prediction, group.group)).metrics


def test_scorer_gives_zero_to_missing_group_and_ignores_extra_group(scorer):
    file_score = scorer.score(sample_conditions({"early": 8.5, "extra": 10.5}, 100, seed=1))
    late, early = file_score.groups
    assert (late.total, file_score.total, file_score.ignored_groups) == (0, pytest.approx(early.total / 2), ("extra",))
    assert [warning.rpartition(": ")[2] for warning in file_score.format_group_warnings()] == ["'<late>'.", "'extra'."]


def test_scorer_leaves_out_group_with_unusable_anchors():
    target = anndata.read_h5ad("target.h5ad")
    target.obs["condition"] = ["single", None, *target.obs["condition"][2:]]
    scorer = vecheck.Scorer(target, *SCORING_INPUTS[1:])
    *scored_groups, single = scorer.score("good.h5ad").groups
    assert (len(scored_groups), single.total, "leaves 0 target" in single.error) == (2, None, True)
    assert "1 target cell" in scorer.notes[-2]
    assert "1 of 3 groups ('single') were left out" in scorer.notes[-1]


def test_scorer_requires_group_column(scorer):
    assert "obs-absent" in scorer.score("reference.h5ad").codes
    with pytest.raises(vecheck.VecheckError, match="`prediction` must be a path or an AnnData"):
        scorer.score(anndata.read_h5ad("good.h5ad").X)
    with pytest.raises(vecheck.VecheckError, match=r"obs\['condition'\].*group_by = \[\]"):
        vecheck.Scorer("reference.h5ad", "target.h5ad", "contract.toml")


@pytest.mark.parametrize(
    ("extra_toml", "expected_columns"),
    [
        (PER_CONDITION_TOML, ("condition",)),
        (f"{PER_CONDITION_TOML}\n[scoring]\ngroup_by = []", ()),
        ('[scoring]\ngroup_by = ["dose", "condition"]', ("dose", "condition")),
    ],
)
def test_group_columns_default_to_cells_per(extra_toml, expected_columns):
    contract = read_contract(write_contract(EMBRYO.genes, extra_toml=extra_toml))
    assert contract.group_columns == expected_columns
    assert set(expected_columns) <= set(contract.required_obs_columns)


def test_free_text_task_changes_neither_hash_nor_coordinates():
    expected_sha256 = read_contract("contract.toml").compute_sha256()
    path = Path("contract.toml")
    path.write_text(f'task = "Drug screen"\n{path.read_text()}')
    contract = read_contract(path)
    assert (contract.compute_sha256(), contract.coordinates.required) == (expected_sha256, False)
    assert vecheck.standing({"contract.toml": 70}).tasks == {"Drug screen": 70}
    assert "energy_distance" in vecheck.metrics("good.h5ad", *SCORING_INPUTS, all=True).metrics


def test_aggregate_group_scores_fills_seed_that_group_left_out():
    template = FileScore.from_report(vecheck.check("good.h5ad", "contract.toml"))
    groups = [
        ScoredGroup("a", template.model_copy(update={"seed_totals": (10, 20, 30)}), [0, 1, 2]),
        ScoredGroup("b", template.model_copy(update={"seed_totals": (50, 70)}), [0, 2]),
    ]
    file_score = aggregate_group_scores(groups, [])
    assert (file_score.seed_totals, file_score.total) == ((30, 40, 50), 40)


def test_metrics_averages_groups():
    result = vecheck.metrics("good.h5ad", *SCORING_INPUTS)
    prediction, target = (select_condition(anndata.read_h5ad(path), "early") for path in ("good.h5ad", "target.h5ad"))
    assert result.groups[1].metrics == vecheck.metrics(prediction, target, "reference.h5ad", "pooled.toml").metrics
    assert result.metrics["mmd_u"] == pytest.approx(np.mean([group.metrics["mmd_u"] for group in result.groups]))


@pytest.mark.slow
def test_why_names_only_the_defective_group(scorer):
    file_score = scorer.score(sample_conditions({"early": 8.5, "<late>": 9.5}, 150, seed=1), why=True)
    late, early = file_score.groups
    assert late.why[0].points > 20 > max((attribution.points for attribution in early.why), default=0)
    assert "most in '<late>'" in file_score.why[0].evidence


@pytest.mark.slow
@pytest.mark.parametrize("command", ["score swapped.h5ad --why", "metrics swapped.h5ad"])
def test_commands_display_groups_in_every_format(run_cli, command):
    assert "<late>" in run_cli(f"{command} {SCORING_OPTIONS}").stdout
    page = run_cli(f"{command} {SCORING_OPTIONS} --format html").stdout
    assert ('<th scope="row">&lt;late&gt;</th>' in page, "<late>" in page) == (True, False)
    rows = list(csv.DictReader(io.StringIO(run_cli(f"{command} {SCORING_OPTIONS} --format csv").stdout)))
    assert "group:early" in rows[0] or rows[-1]["group"] == "early"


def test_backtest_scores_folds_and_baselines_by_group():
    stages = {day: sample_conditions({"a": day, "b": day + 0.5}, 150) for day in (8.0, 9.0, 10.0)}
    fold = vecheck.backtest(lambda stages, _: stages[max(stages)], stages, "contract.toml").folds[-1]
    assert [(group.group, group.total) for group in fold.groups] == [("a", pytest.approx(50)), ("b", pytest.approx(50))]
    assert fold.baselines["linear"] > 50


@pytest.mark.slow
def test_intake_and_bundle_score_by_group_without_disclosing_groups(scorer):
    expected_totals = [pytest.approx(scorer.score(path).total, abs=0.005) for path in ("good.h5ad", "swapped.h5ad")]
    Path("inbox").mkdir()
    for name in ("good.h5ad", "swapped.h5ad"):
        Path(name).copy_into("inbox")
    files = vecheck.intake("inbox", "results", "contract.toml", target="target.h5ad", reference="reference.h5ad").files
    assert [(file.total, file.repeat_of, len(file.groups)) for file in files] == [
        (total, None, 2) for total in expected_totals
    ]
    assert "group:early" in Path("results/summary.csv").read_text()

    stage_paths = map(Path, SCORING_INPUTS[:2])
    contract = vecheck.load_contract("contract.toml")
    bundle = write_bundle("codabench", *stage_paths, contract, Path("bundle"), seeds=1, subsample="auto")
    feedback = score_upload(Path("swapped.h5ad"), lambda: bundle[1])
    assert (feedback.scores["total"], "early" in feedback.format_message()) == (expected_totals[1], False)


@pytest.mark.slow
@requires_shared_data
def test_scorer_prefers_true_knockout_labels_on_thp1():
    adata = anndata.read_h5ad(SHARED_DATA_DIRECTORY / "real/thp1_knockouts.h5ad")
    write_contract(adata.var_names, extra_toml='[scoring]\ngroup_by = ["target"]')
    knockouts = adata[adata.obs["target"].isin(["IFNGR1", "JAK2", "SMAD4", "STAT1"])]
    scorer = vecheck.Scorer(
        knockouts[::2].copy(), adata[adata.obs["target"] == "non-targeting"].copy(), "contract.toml"
    )
    prediction = knockouts[1::2].copy()
    true_total = scorer.score(prediction).total
    prediction.obs["target"] = np.random.default_rng(0).permutation(prediction.obs["target"])
    assert true_total > scorer.score(prediction).total + 5


def test_score_reports_leak_of_one_group_below_pooled_threshold():
    leaked_cells = select_condition(anndata.read_h5ad("target.h5ad"), "early")[:30]
    predicted_cells = select_condition(sample_conditions(DAYS, 300, seed=1), "<late>")
    scorer = vecheck.Scorer(*SCORING_INPUTS)
    result = scorer.score(anndata.concat([leaked_cells, predicted_cells], index_unique="-"))
    assert "in one group or in all" in get_finding(result, "population-target-cells").message
    assert "population-target-cells" not in scorer.score("good.h5ad").codes


@pytest.mark.slow
def test_audit_contract_sizes_predictions_within_group_limit():
    contract = write_contract(EMBRYO.genes, extra_toml=f"{PER_CONDITION_TOML}\nmax = 80")
    assert vecheck.audit_contract("target.h5ad", "reference.h5ad", contract).prediction_cells == 160
