"""The state of one output directory across multiple intake runs."""

import csv
import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import anndata
import pytest

import vecheck
from tests.support import REPOSITORY_ROOT, run_subprocess, write_contract
from vecheck.fixtures import Embryo, save
from vecheck.schemas import VecheckError, built_in_contracts, read_contract
from vecheck.submissions import inbox
from vecheck.submissions.isolation import LocalExecutor
from vecheck.submissions.settings import build_anchor_notes

GROUND_TRUTH_OPTIONS = {"target": "target.h5ad", "reference": "reference.h5ad", "subsample": 1}
EMBRYO = Embryo(60, density=0.3)


@pytest.fixture(autouse=True)
def write_board_and_inbox():
    Path("inbox").mkdir()
    for name, cell_count, stage in (("target", 300, 10.5), ("reference", 200, 9.5), ("inbox/good", 80, 10.4)):
        save(EMBRYO.sample(cell_count, stage), Path(f"{name}.h5ad"))
    save(EMBRYO.sample(100, 9.5, seed=1), Path("inbox/idle.h5ad"))
    write_contract(EMBRYO.genes)


def run_intake(contract="contract.toml", **options):
    return {file.path: file for file in vecheck.intake("inbox", "output", contract, **options).files}


def snapshot_output_directory():
    return {path: path.read_bytes() for path in Path("output").rglob("*") if path.is_file()}


def read_events():
    return [json.loads(line) for line in Path("output/events.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_intake_arrival_order_ignores_mtime():
    first_files = run_intake()
    os.utime(shutil.copy("inbox/idle.h5ad", "inbox/a.h5ad"), (0, 0))
    os.utime("inbox/idle.h5ad")
    files = run_intake()
    assert files["a.h5ad"].repeat_of == "idle.h5ad"
    assert files["idle.h5ad"].repeat_of is None
    assert first_files["idle.h5ad"].received_at == files["idle.h5ad"].received_at < files["a.h5ad"].received_at
    save(EMBRYO.sample(100, 10, seed=2), Path("inbox/idle.h5ad"))
    assert run_intake()["a.h5ad"].repeat_of == "idle.h5ad"


@pytest.mark.slow
def test_intake_preserves_arrival_order_after_timeout():
    assert run_intake(timeout=1e-6)["idle.h5ad"].verdict == "unchecked"
    shutil.copy("inbox/idle.h5ad", "inbox/a.h5ad")
    os.utime("inbox/a.h5ad", (0, 0))
    assert run_intake()["a.h5ad"].repeat_of == "idle.h5ad"


@pytest.mark.slow
def test_intake_persists_contract_and_ground_truth(run_cli):
    first_result = run_intake(seeds=2, **GROUND_TRUTH_OPTIONS)["good.h5ad"]
    contract_sha256 = read_contract("contract.toml").compute_sha256()
    before = snapshot_output_directory()
    Path("contract.toml").unlink()
    Path("contract.txt").unlink()
    assert run_cli("intake inbox -o output").exit_status == 0
    modified_paths = {path for path, content in snapshot_output_directory().items() if content != before[path]}
    assert modified_paths <= {Path("output/.state/arrivals.json")}
    assert read_contract(f"output/contracts/{contract_sha256}.toml").genes.names == tuple(EMBRYO.genes)

    save(EMBRYO.sample(90, 10.1, seed=2), Path("inbox/late.h5ad"))
    seed_counts = [(path, len(file.seed_totals)) for path, file in run_intake(None).items()]
    assert seed_counts == [("good.h5ad", 2), ("late.h5ad", 2), ("idle.h5ad", 2)]
    row = next(csv.DictReader(Path("output/summary.csv").read_text().splitlines()))
    assert row["received_at"] == first_result.received_at
    assert row["tool_version"] == vecheck.__version__
    assert float(row["mmd_u"]) == pytest.approx(first_result.metrics["mmd_u"].points, abs=1e-4)

    shutil.copy("inbox/good.h5ad", "target.h5ad")
    assert "has changed" in run_cli("intake inbox -o output").stderr


@pytest.mark.slow
def test_intake_does_not_persist_unusable_ground_truth():
    Path("empty").mkdir()
    with pytest.raises(VecheckError, match="target"):
        vecheck.intake("empty", "output", "contract.toml", **GROUND_TRUTH_OPTIONS | {"target": "contract.txt"})
    assert not Path("output/intake.json").exists()
    with pytest.raises(VecheckError, match="names the target"):
        run_intake(against="target.h5ad", **GROUND_TRUTH_OPTIONS)


@pytest.mark.slow
def test_intake_dry_run_lists_changes_without_writing(run_cli):
    run_intake(**GROUND_TRUTH_OPTIONS)
    before = snapshot_output_directory()
    Path("contract.toml").write_text(Path("contract.toml").read_text().replace("min = 1\n", "min = 90\n"))
    result = run_cli("intake inbox -o output -c contract.toml --dry-run --format json").json
    assert [tuple(change.values()) for change in result["changes"]] == [
        ("idle.h5ad", "valid", "valid", 2, 1),
        ("good.h5ad", "valid", "invalid", 1, None),
    ]
    assert snapshot_output_directory() == before
    assert "none -> invalid" in run_cli("intake inbox -o other -c contract.toml --dry-run").stdout
    assert not Path("other").exists()


@pytest.mark.slow
def test_intake_appends_to_event_log_and_stores_every_contract():
    run_intake()
    before = Path("output/events.jsonl").read_text()
    write_contract(EMBRYO.genes, extra_toml="[limits]\nobjects = 999")
    run_intake()
    assert Path("output/events.jsonl").read_text().startswith(before)
    assert [event.get("reason", event["event"]) for event in read_events()] == [
        *("settings", "new", "new"),
        *("settings", "contract", "contract"),
    ]
    hashes = {json.loads(path.read_text())["contract_sha256"] for path in Path("output").glob("[rh]*/*.json")}
    assert {read_contract(path).compute_sha256() for path in Path("output/contracts").glob("*.toml")} == hashes
    assert len(hashes) == 2


@pytest.mark.slow
def test_intake_defers_incomplete_uploads():
    content = Path("inbox/good.h5ad").read_bytes()
    truncated_files = {f"{size}.h5ad": content[:size] for size in (0, 5, 99, 100, 9000)}
    ignored_files = {"x.h5ad.PART": content, "x.h5ad.crdownload": content, "Thumbs.db": b""}
    for name, file_content in (truncated_files | ignored_files).items():
        Path("inbox", name).write_bytes(file_content)
    result = vecheck.intake("inbox", "output", "contract.toml")
    assert set(result.waiting) == set(truncated_files)
    assert len(result.files) == 7
    assert {file.verdict for file in result.files if file.path in truncated_files} == {"unchecked"}
    Path("inbox/9000.h5ad").write_bytes(content)
    files = run_intake(wait=0)
    assert [files[name].verdict for name in truncated_files] == ["invalid"] * 4 + ["valid"]


@pytest.mark.slow
def test_intake_skips_unmodified_file_but_detects_change_with_same_size_and_mtime(monkeypatch):
    monkeypatch.setattr(inbox, "_TIMESTAMP_GRANULARITY_SECONDS", 0)
    run_intake()
    started_jobs = []
    run_jobs = LocalExecutor.run_jobs

    def record_jobs(executor, jobs, *args):
        started_jobs.extend(jobs)
        return run_jobs(executor, jobs, *args)

    monkeypatch.setattr(LocalExecutor, "run_jobs", record_jobs)
    path = Path("inbox/good.h5ad")
    stat_result = path.stat()
    path.write_bytes(bytes(stat_result.st_size))
    os.utime(path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    assert run_intake()["good.h5ad"].verdict == "invalid"
    assert [job.display_path for job in started_jobs] == ["good.h5ad"]


@pytest.mark.slow
def test_intake_uses_valid_custom_anchors_and_rejects_inverted_ones():
    write_contract(EMBRYO.genes, extra_toml="[scoring.anchors.mmd_u]\nfloor = 0.5\nceiling = 0.001")
    result = vecheck.intake("inbox", "output", "contract.toml", **GROUND_TRUTH_OPTIONS)
    assert {(file.metrics["mmd_u"].floor, file.metrics["mmd_u"].ceiling) for file in result.files} == {(0.5, 0.001)}
    assert result.notes == ("The contract's own anchors were used for mmd_u.",)
    write_contract(EMBRYO.genes, extra_toml="[scoring.anchors.mmd_u]\nfloor = 0.001\nceiling = 0.5")
    with pytest.raises(VecheckError, match=r"wrong order.*scoring\.anchors\.mmd_u"):
        run_intake()


def test_build_anchor_notes_reports_ignored_published_anchors():
    [note] = build_anchor_notes(read_contract("T3:gata4"))
    assert "published anchors were not used" in note


@pytest.mark.slow
def test_intake_accepts_in_memory_stages_only_if_passed_in_each_run():
    options = {name: anndata.read_h5ad(f"{name}.h5ad") for name in ("target", "reference")} | {"subsample": 1}
    expected = vecheck.check_isolated(anndata.read_h5ad("inbox/good.h5ad"), "contract.toml", **options)
    assert run_intake(against=options["reference"], **options)["good.h5ad"].total == expected.total
    assert vecheck.intake("inbox", "output", against=[options["reference"]], **options).newly_checked == 0
    with pytest.raises(VecheckError, match="was an in-memory AnnData"):
        run_intake()


@pytest.mark.slow
def test_participant_message_omits_server_paths_and_pre_submission_advice():
    prediction = anndata.read_h5ad("inbox/good.h5ad")
    save(prediction[:, ::-1], Path("inbox/reversed.h5ad"))
    shutil.copy("reference.h5ad", "inbox/same.h5ad")
    files = run_intake(Path("contract.toml").resolve(), against=Path("reference.h5ad").resolve())
    assert "released-copy" in files["same.h5ad"].codes
    messages = "".join(map(vecheck.participant_message, files.values()))
    assert "vecheck fix reversed.h5ad -c contract.toml" in messages
    assert [text for text in ("CONTRACT", "do not submit", str(Path.cwd())) if text in messages] == []


@pytest.mark.slow
def test_supervisor_imports_vendored_vecheck_but_not_working_directory():
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(REPOSITORY_ROOT / "validator", "program/vecheck", ignore=ignore)
    shutil.copytree(REPOSITORY_ROOT / "schemas", "program/vecheck/schemas", ignore=ignore)
    worker_path = Path("program/vecheck/submissions/worker.py")
    worker_path.write_text(worker_path.read_text() + "\nopen('vendored_copy_imported', 'w').close()")
    Path("h5py.py").write_text("raise SystemExit('imported from the working directory')")
    Path("program/score.py").write_text(
        f"import sys; sys.path.append({sysconfig.get_path('purelib')!r}); import vecheck\n"
        "print(vecheck.check_isolated('inbox/good.h5ad', 'contract.toml').verdict)"
    )
    assert run_subprocess(sys.executable, "-S", "program/score.py").stdout == "valid\n"
    assert Path("vendored_copy_imported").exists()


@pytest.mark.slow
@pytest.mark.parametrize("contract", built_in_contracts(), ids=lambda contract: contract.name)
def test_intake_round_trips_built_in_contract(contract):
    Path("empty").mkdir()
    vecheck.intake("empty", "output", contract.name)
    vecheck.intake("empty", "output")
    logged_contracts = [(event["contract"], event["contract_sha256"]) for event in read_events()]
    assert logged_contracts == [(contract.name, contract.compute_sha256())]


@pytest.mark.slow
def test_intake_stores_plot_data_even_if_result_omits_it():
    assert run_intake(pictures=False)["good.h5ad"].evidence is None
    assert run_intake()["good.h5ad"].evidence.cells == 80


@pytest.mark.slow
def test_intake_message_includes_score_only_while_option_is_stored(run_cli, monkeypatch):
    monkeypatch.setattr(inbox, "_TIMESTAMP_GRANULARITY_SECONDS", 0)
    file = run_intake(**GROUND_TRUTH_OPTIONS)["good.h5ad"]
    message_path, edited_path = (Path(f"output/receipts/{name}.h5ad.txt") for name in ("good", "idle"))
    message = message_path.read_text()
    assert "score" not in message
    edited_path.write_text("edited by the organiser")
    assert run_cli("intake inbox -o output --show-score --format json").json["newly_checked"] == 0
    expected = f"{message}Its score is {file.total:.2f}.\n"
    assert message_path.read_text() == vecheck.participant_message(file, show_score=True) == expected
    assert edited_path.read_text() == "edited by the organiser"
    Path("inbox/text.h5ad").write_text("not HDF5")
    shutil.copy("inbox/good.h5ad", "inbox/late.h5ad")
    run_intake()
    assert Path("output/receipts/late.h5ad.txt").read_text() == expected.replace("good", "late")
    assert "Its score" not in Path("output/receipts/text.h5ad.txt").read_text()
    run_cli("intake inbox -o output --no-show-score")
    assert message_path.read_text() == message


def test_intake_note_names_parameter_in_python_and_option_in_cli(run_cli):
    Path("empty").mkdir()
    Path("pyproject.toml").write_text('[tool.vecheck]\ncontract = "contract.toml"')
    vecheck.intake("empty", "output")
    write_contract(EMBRYO.genes, extra_toml="[limits]\nobjects = 999")
    assert vecheck.intake("empty", "output").notes[0].endswith("pass it as `contract`.")
    assert run_cli("intake empty -o output --format json").json["notes"][0].endswith("pass it as --contract.")
