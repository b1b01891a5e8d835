import csv
import io
from pathlib import Path

import anndata
import pytest

import vecheck
from tests.support import write_contract
from vecheck.fixtures import save
from vecheck.schemas.stages import format_time

STAGES = {8.5: "early.h5ad", 9.5: "reference.h5ad", 10.5: "target.h5ad"}
ARGUMENTS = "E8.5=early.h5ad E9.5=reference.h5ad e10.5=target.h5ad -c contract.toml --subsample 0.5"


@pytest.fixture(autouse=True)
def early_stage(heart_embryo, monkeypatch):
    save(heart_embryo.sample(700, 8.5), Path("early.h5ad"))
    write_contract(heart_embryo.genes, "T1:val")
    monkeypatch.syspath_prepend(Path())  # restores sys.path, which the command modifies


def run_backtest(predict, stages=STAGES, **options):
    return vecheck.backtest(predict, stages, "contract.toml", subsample=0.5, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("interpolate", "expected_folds"), [(False, {9.5: (8.5,), 10.5: (8.5, 9.5)}), (True, {9.5: (8.5, 10.5)})]
)
def test_backtest_withholds_target_stage_from_predict(heart_embryo, interpolate, expected_folds):
    training_days_by_target = {}
    progress_calls = []

    def predict(stages, time):
        training_days_by_target[time] = tuple(stages)
        return heart_embryo.sample(400, time, seed=5)

    result = run_backtest(
        predict,
        dict(reversed(STAGES.items())),
        interpolate=interpolate,
        progress=lambda *counts: progress_calls.append(counts),
    )
    assert training_days_by_target == expected_folds == {fold.time: fold.given for fold in result.folds}
    assert progress_calls == [(index, len(expected_folds)) for index in range(len(expected_folds))]
    assert all(fold.total > max(fold.baselines.values()) for fold in result.folds)
    assert result.folds[-1].baselines["linear"] > result.folds[-1].baselines["carry-forward"]


@pytest.mark.slow
def test_backtest_fold_matches_score():
    last_fold = run_backtest(lambda stages, time: anndata.read_h5ad("good.h5ad")).folds[-1]
    [file_score] = vecheck.score("good.h5ad", "target.h5ad", "reference.h5ad", "contract.toml", subsample=0.5).files
    assert (last_fold.total, last_fold.metrics, last_fold.baselines["carry-forward"]) == (
        file_score.total,
        file_score.metrics,
        file_score.unchanged,
    )


@pytest.mark.slow
def test_backtest_passes_independent_copies_to_predict():
    combined = anndata.concat([anndata.read_h5ad(file) for file in STAGES.values()], label="day", index_unique="-")
    stages = {day: combined[combined.obs["day"] == str(index)] for index, day in enumerate(STAGES)}
    original_sum = combined.X.sum()
    view_flags = []

    def predict(training_stages, time):
        result = training_stages[max(training_stages)].copy()
        for stage in training_stages.values():
            view_flags.append(stage.is_view)
            stage.X *= 0
        return result

    result = run_backtest(predict, stages)
    assert (combined.X.sum(), any(view_flags)) == (original_sum, False)
    assert [fold.total for fold in result.folds] == [fold.baselines["carry-forward"] for fold in result.folds]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_failure", "expected_message"),
    [
        (lambda stage: 1 / 0, "ZeroDivisionError"),
        (lambda stage: None, "NoneType"),
        (lambda stage: stage[:, ::-1], "invalid"),
    ],
)
def test_backtest_reports_failed_fold_and_continues(make_failure, expected_message):
    first, second = run_backtest(lambda stages, time: make_failure(stages[8.5]) if time == 9.5 else stages[9.5]).folds
    assert (first.total, expected_message in first.error, second.error, second.total > 0) == (None, True, None, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stages", "expected_message"),
    [
        ({8.5: "early.h5ad"}, "two stages"),
        ({8.5: "early.h5ad", "E8.5": "target.h5ad"}, "same day"),
        ({8.5: "early.h5ad", 9.5: "early.h5ad"}, "same cells"),
        ({8.5: "early.h5ad", 9.5: "absent.h5ad"}, "absent.h5ad"),
        ({8.5: "early.h5ad", float("nan"): "target.h5ad"}, "nan"),
        (["early.h5ad", "target.h5ad"], "`stages` must be a mapping"),
    ],
)
def test_backtest_rejects_invalid_stages_before_predict(stages, expected_message):
    with pytest.raises(vecheck.VecheckError, match=expected_message):
        run_backtest(lambda *_: pytest.fail("predict was called"), stages)


@pytest.mark.slow
def test_backtest_command_redirects_predict_output_to_stderr(run_cli):
    Path("verbose_model.py").write_text(
        "def predict(stages, time):\n    print('epoch 1')\n    return stages[max(stages)]\n"
    )
    result = run_cli(f"backtest verbose_model:predict {ARGUMENTS} --format json")
    assert (result.exit_status, result.stderr.count("epoch 1")) == (0, 2)
    assert {"time", "given", "total", "metrics", "baselines"} <= set(result.json["folds"][0])
    rows = list(
        csv.DictReader(io.StringIO(run_cli(f"backtest verbose_model.py:predict {ARGUMENTS} --format csv").stdout))
    )
    assert [(row["time"], bool(row["linear"])) for row in rows] == [("9.5", False), ("10.5", True)]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["txt", "json", "csv", "html"])
def test_backtest_command_overwrites_earlier_output(run_cli, suffix):
    Path("simple_model.py").write_text("def predict(stages, time):\n    return stages[max(stages)]\n")
    command_line = f"backtest simple_model:predict {ARGUMENTS} --interpolate -o out.{suffix}"
    assert (run_cli(command_line).exit_status, run_cli(command_line).exit_status) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "expected_message"),
    [("failing", "MODULE:FUNCTION"), ("absent:f", "absent"), ("failing:g", "'g'"), ("failing:f", "ValueError: no")],
)
def test_backtest_command_exits_2_for_unusable_function(run_cli, function, expected_message):
    Path("failing.py").write_text("def f(stages, time):\n    raise ValueError('no')\n")
    result = run_cli(f"backtest {function} {ARGUMENTS}")
    assert (result.exit_status, expected_message in result.stdout + result.stderr) == (2, True)


@pytest.mark.slow
def test_backtest_ranks_methods_on_common_stages(heart_embryo):
    methods = {
        "broken": lambda stages, time: 1 / 0,
        "unchanged": lambda stages, time: stages[max(stages)][::2],
        "true": lambda stages, time: heart_embryo.sample(400, time, seed=5),
        "needs two stages": lambda stages, time: stages[9.5][::2],
    }
    result = run_backtest(methods)
    assert [(fold.time, fold.method) for fold in result.folds] == [
        (day, name) for day in (9.5, 10.5) for name in methods
    ]
    best, second, tied, unranked = result.ranking
    assert (best.method, best.total, best.times) == ("true", pytest.approx(result.folds[6].total), (10.5,))
    assert best.low < best.total < best.high
    assert (second.lead.of, second.lead.low > 0, second.within_noise_of) == ("true", True, None)
    assert (tied.rank, tied.within_noise_of, unranked.method, unranked.rank) == (2, "unchanged", "broken", None)
    assert "leaves out E9.5" in result.notes[0]
    assert list(result.to_dataframe()["method"]) == 2 * list(methods)
    assert "2. unchanged" in result._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize("methods", [{}, {"name": 1}, {1: print}])
def test_backtest_rejects_invalid_methods(methods):
    with pytest.raises(vecheck.VecheckError, match="`predict`"):
        run_backtest(methods)


@pytest.mark.slow
def test_backtest_command_ranks_modules_with_same_name(run_cli):
    for directory, step in (("first", 2), ("second", 3)):
        Path(directory).mkdir()
        Path(directory, "same_name.py").write_text(f"def f(stages, time):\n    return stages[max(stages)][::{step}]\n")
    command_line = f"backtest half=first/same_name.py:f second/same_name.py:f {ARGUMENTS}"
    result = run_cli(f"{command_line} --format json").json
    totals = {entry["method"]: entry["total"] for entry in result["ranking"]}
    assert totals["half"] == pytest.approx(sum(fold["total"] for fold in result["folds"][::2]) / 2)
    assert totals["half"] != totals["second/same_name.py:f"]
    output = run_cli(f"{command_line} --interpolate").stdout
    assert all(text in output for text in ("E9.5 (half)", "leads it by"))
    assert "Two methods" in run_cli(f"backtest a=first/same_name.py:f a=second/same_name.py:f {ARGUMENTS}").stderr


@pytest.mark.parametrize(("time", "expected"), [(9.5, "E9.5"), (10.0, "E10.0"), (400.0, "400"), (-1.5, "-1.5")])
def test_format_time_prefixes_only_possible_embryonic_days(time, expected):
    assert format_time(time) == expected
