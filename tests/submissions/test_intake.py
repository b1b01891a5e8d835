import csv
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import anndata
import h5py
import pytest

import vecheck
from tests.submissions.servers import wait_until
from tests.support import VECHECK_COMMAND, get_finding
from vecheck.fixtures import save
from vecheck.fixtures.recipes import replace_dataset
from vecheck.schemas import Receipt

INTAKE_COMMAND = "intake inbox --output output -c contract.toml"
GROUND_TRUTH_ARGUMENTS = "--target target.h5ad --reference reference.h5ad --subsample 0.5"
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="requires /proc and an enforced RLIMIT_AS")


@pytest.fixture
def spawn_supervisors(monkeypatch):
    """Start each supervisor as a new interpreter, as the product does."""
    monkeypatch.setattr("vecheck.submissions.isolation.Popen", subprocess.Popen)


@pytest.fixture(autouse=True)
def populate_inbox(heart_embryo):
    Path("inbox").mkdir()
    for name in ("good.h5ad", "idle.h5ad"):
        shutil.copy(name, "inbox")
    Path("inbox/partial.h5ad").write_bytes(Path("good.h5ad").read_bytes()[:9000])
    os.utime("inbox/partial.h5ad", (0, 0))  # too old to count as an upload in progress


def run_intake(**options):
    return vecheck.intake("inbox", "output", "contract.toml", **options)


def start_intake_process(*arguments, stdout=subprocess.DEVNULL):
    return subprocess.Popen([*VECHECK_COMMAND, *INTAKE_COMMAND.split(), *arguments], stdout=stdout)


def read_summary():
    return {row["path"]: row for row in csv.DictReader(Path("output/summary.csv").read_text().splitlines())}


def snapshot_receipts():
    return {path.name: (path.read_text(), path.stat().st_ino) for path in Path("output/receipts").glob("*.json")}


def add_valid_uploads(count):
    for index in range(count):
        shutil.copy("good.h5ad", f"inbox/{index}.h5ad")


def list_child_pids(pid):
    path = Path(f"/proc/{pid}/task/{pid}/children")
    return [int(child_pid) for child_pid in path.read_text().split()] if path.exists() else []


def suspend_busy_worker(supervisor_pid):
    """Send SIGSTOP to a worker that has not yet written its result, and return its pid."""
    for pid in list_child_pids(supervisor_pid):
        try:
            os.kill(pid, signal.SIGSTOP)
            if any(str(link.readlink()).endswith(".h5ad") for link in Path(f"/proc/{pid}/fd").iterdir()):
                return pid
            os.kill(pid, signal.SIGCONT)
        except OSError:
            subprocess.run(["sh", "-c", f"kill -CONT {pid} 2>/dev/null"], check=False)
    return None


@pytest.mark.slow
@pytest.mark.usefixtures("spawn_supervisors")
def test_intake_writes_receipts_messages_and_summary(run_cli):
    before = {path: path.read_bytes() for path in Path("inbox").iterdir()}
    result = run_cli(f"intake {Path('inbox').resolve()} -o output -c {Path('contract.toml').resolve()} --format json")
    expected = {"partial.h5ad": "invalid", "good.h5ad": "valid", "idle.h5ad": "valid"}
    assert result.exit_status == 0
    assert {file["path"]: file["verdict"] for file in result.json["files"]} == expected
    assert {path: row["verdict"] for path, row in read_summary().items()} == expected
    assert {path: path.read_bytes() for path in Path("inbox").iterdir()} == before
    for path, content in before.items():
        receipt = Receipt.model_validate_json(Path(f"output/receipts/{path.name}.json").read_text())
        assert receipt.sha256 == hashlib.sha256(content).hexdigest()
        assert receipt.tool_version == vecheck.__version__
        assert receipt.contract_sha256 == vecheck.load_contract("contract.toml").compute_sha256()
    assert "truncated" in Path("output/receipts/partial.h5ad.txt").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("spawn_supervisors")
def test_intake_message_omits_server_paths_scores_and_other_teams(run_cli):
    adata = anndata.read_h5ad("good.h5ad")
    save(adata[:, ::-1], Path("inbox/reversed.h5ad"))
    save(adata, Path("inbox/duplicate.h5ad"), "dense")
    inbox, output, contract = (Path(name).resolve() for name in ("inbox", "output", "contract.toml"))
    run_cli(f"intake {inbox} -o {output} -c {contract} {GROUND_TRUTH_ARGUMENTS}")
    messages = "".join(Path(f"output/receipts/{name}.h5ad.txt").read_text() for name in ("reversed", "duplicate"))
    assert "vecheck fix reversed.h5ad" in messages
    private_strings = (str(Path.cwd()), "target", "good.h5ad", read_summary()["duplicate.h5ad"]["total"][:4])
    assert [text for text in private_strings if text in messages] == []


@pytest.mark.slow
def test_intake_detects_duplicates_by_content():
    adata = anndata.read_h5ad("good.h5ad")
    Path("inbox/team").mkdir()
    save(adata, Path("inbox/team/a.h5ad"), "dense+gzip")
    save(adata, Path("inbox/b.h5ad"), "csc")
    adata.obsm["spatial_3D"][0, 0] += 1
    save(adata, Path("inbox/moved.h5ad"))
    run_intake()
    originals = {path: row["repeat_of"] for path, row in read_summary().items() if row["repeat_of"]}
    assert originals == {"b.h5ad": "good.h5ad", "team/a.h5ad": "good.h5ad"}


@pytest.mark.slow
def test_intake_rechecks_only_changed_files():
    assert run_intake().newly_checked == 3
    before = snapshot_receipts()
    os.utime("inbox/good.h5ad")
    assert run_intake().newly_checked == 0
    assert snapshot_receipts() == before
    shutil.copy("good.h5ad", "inbox/partial.h5ad")
    Path("output/receipts/idle.h5ad.json").write_text("{ corrupted")
    assert run_intake().newly_checked == 2
    history = {path.read_text() for path in Path("output/history").iterdir()}
    assert history == {before["partial.h5ad.json"][0], "{ corrupted"}
    Path("contract.toml").write_text(Path("contract.toml").read_text().replace("100000", "10"))
    assert [file.verdict for file in run_intake().files] == ["invalid"] * 3


def test_receipt_round_trips_schema_version_1():
    text = Path(__file__).with_name("receipt_1.json").read_text()
    assert Receipt.model_validate_json(text).model_dump(mode="json", exclude_unset=True) == json.loads(text)


@pytest.mark.slow
def test_intake_does_not_open_symlinks_or_fifos(run_cli):
    Path("inbox/link.h5ad").symlink_to("../target.h5ad")
    Path("inbox/directory").symlink_to("..")
    os.mkfifo("inbox/fifo.h5ad")
    assert run_cli(INTAKE_COMMAND).exit_status == 2
    rows = [read_summary()[name] for name in ("link.h5ad", "directory", "fifo.h5ad")]
    assert {(row["verdict"], row["sha256"]) for row in rows} == {("unchecked", "")}


@pytest.mark.slow
def test_intake_escapes_unsafe_file_names():
    for name in (b"=cmd|calc.h5ad", b"a;+1.h5ad", b"new\nline\x1b[2J.h5ad", b"\xff.h5ad", b"x" * 250 + b".h5ad"):
        Path("inbox", os.fsdecode(name)).touch()
    run_intake(wait=0)
    assert {"'=cmd|calc.h5ad", "a;'+1.h5ad", "new\\nline\\x1b[2J.h5ad", "\\xff.h5ad"} < set(read_summary())
    assert len(snapshot_receipts()) == 8


@pytest.mark.slow
def test_intake_ranks_summary_by_same_totals_as_score(run_cli):
    run_intake()
    command = f"{INTAKE_COMMAND} {GROUND_TRUTH_ARGUMENTS}"
    assert run_cli(command).exit_status == 0
    ranks = [(path, row["rank"]) for path, row in read_summary().items()]
    assert ranks == [("good.h5ad", "1"), ("idle.h5ad", "2"), ("partial.h5ad", "")]
    expected = vecheck.score("good.h5ad", "target.h5ad", "reference.h5ad", "contract.toml", subsample=0.5)
    assert float(read_summary()["good.h5ad"]["total"]) == pytest.approx(expected.files[0].total, abs=0.02)
    assert run_cli(f"{command} --format json").json["newly_checked"] == 0
    assert run_cli(command.replace("target.h5ad", "inbox/partial.h5ad")).exit_status == 2


@pytest.mark.slow
@pytest.mark.usefixtures("spawn_supervisors")
def test_check_isolated_rejects_oversized_file():
    with Path("contract.toml").open("a") as contract_file:
        contract_file.write("[limits]\nfile_bytes = 10000")
    assert vecheck.check_isolated("good.h5ad", "contract.toml").codes == {"file-size"}


@pytest.mark.slow
@requires_linux
@pytest.mark.usefixtures("spawn_supervisors")
def test_intake_isolates_and_retries_file_over_memory_limit():
    shutil.copy("good.h5ad", "inbox/large.h5ad")
    with h5py.File("inbox/large.h5ad", "r+") as file:
        file["uns/zeros"] = [0]
        shape = (2 * 10**8,)
        dataset = replace_dataset(file, "uns/zeros", shape=shape, dtype="u1", chunks=shape, compression="lzf")
        dataset[0] = 1
    files = {file.path: file for file in run_intake(memory=100).files}
    assert files["large.h5ad"].verdict == "unchecked"
    assert files["good.h5ad"].verdict == "valid"
    assert "memory" in get_finding(files["large.h5ad"], "file-unchecked").message
    assert run_intake().newly_checked == 1
    assert read_summary()["large.h5ad"]["verdict"] == "valid"


@pytest.mark.slow
@requires_linux
@pytest.mark.parametrize(("signal_number", "cause"), [(signal.SIGSEGV, "crashed"), (signal.SIGSTOP, "time limit")])
def test_intake_isolates_worker_crash_or_timeout(signal_number, cause):
    add_valid_uploads(20)
    with start_intake_process("--timeout", "3", "--format", "json", stdout=subprocess.PIPE) as process:
        wait_until(lambda: any(map(list_child_pids, list_child_pids(process.pid))) and snapshot_receipts())
        [supervisor_pid] = list_child_pids(process.pid)
        os.kill(wait_until(lambda: suspend_busy_worker(supervisor_pid)), signal_number)
        if signal_number != signal.SIGSTOP:
            os.killpg(supervisor_pid, signal.SIGCONT)
        files = json.loads(process.stdout.read())["files"]
    [unchecked_file] = [file for file in files if file["verdict"] == "unchecked"]
    assert process.returncode == 2
    assert len(files) == 23
    assert cause in unchecked_file["findings"][0]["message"]
    assert run_intake().newly_checked == 1


@pytest.mark.slow
@requires_linux
def test_intake_restarts_killed_supervisor():
    add_valid_uploads(20)
    with start_intake_process() as process:
        wait_until(snapshot_receipts)
        os.kill(list_child_pids(process.pid)[0], signal.SIGKILL)
    assert process.returncode == 0
    assert len(read_summary()) == 23


@pytest.mark.slow
def test_intake_resumes_after_kill_without_losing_or_rewriting_receipts():
    add_valid_uploads(30)
    receipts = {}
    for min_count in (1, 8, 16):
        with start_intake_process() as process:
            wait_until(lambda min_count=min_count: len(list(Path("output/receipts").glob("*.json"))) >= min_count)
            process.kill()
        assert receipts.items() <= snapshot_receipts().items()
        receipts = snapshot_receipts()
    assert run_intake().newly_checked == 33 - len(receipts)
    assert receipts.items() <= snapshot_receipts().items()
    assert len(read_summary()) == 33
    assert len(list(Path("output/receipts").iterdir())) == 66


@pytest.mark.slow
def test_intake_checks_each_file_once_across_concurrent_runs():
    add_valid_uploads(20)
    processes = [start_intake_process("--format", "json", stdout=subprocess.PIPE) for _ in range(2)]
    assert sorted(json.loads(process.communicate()[0])["newly_checked"] for process in processes) == [0, 23]
    assert len(read_summary()) == 23


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    ["absent -o output", "inbox -o inbox", "inbox -o output --jobs 0", "inbox -o output --target target.h5ad"],
)
def test_intake_rejects_invalid_arguments(run_cli, arguments):
    assert run_cli(f"intake {arguments}").exit_status == 2
    assert len(list(Path("inbox").iterdir())) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("name", "value"), [("jobs", 0), ("timeout", float("nan")), ("memory", 0), ("wait", -1)])
def test_intake_error_names_invalid_limit_and_value(run_cli, name, value):
    with pytest.raises(vecheck.VecheckError, match=f"`{name}` must be .*, got {value}"):
        run_intake(**{name: value})
    assert f"--{name} must be" in run_cli(f"{INTAKE_COMMAND} --{name}={value}").stderr


@pytest.mark.slow
def test_intake_detects_duplicate_of_removed_file():
    run_intake()
    Path("inbox/good.h5ad").unlink()
    shutil.copy("good.h5ad", "inbox/duplicate.h5ad")
    run_intake()
    assert read_summary()["duplicate.h5ad"]["repeat_of"] == "good.h5ad"


@pytest.mark.slow
def test_intake_never_uses_pyproject_inside_inbox(run_cli, monkeypatch):
    Path("inbox/pyproject.toml").write_text('[tool.vecheck]\ncontract = "../contract.toml"')
    assert {file.contract for file in vecheck.intake("inbox", "output").files} == {"T1"}
    monkeypatch.chdir("inbox")
    assert "inside the inbox" in run_cli("intake . --output ../output").stderr


@pytest.mark.parametrize(
    "arguments", ["--target inbox/good.h5ad --wt good.h5ad", "--target good.h5ad --wt inbox/good.h5ad"]
)
def test_intake_rejects_ground_truth_inside_inbox(run_cli, arguments):
    result = run_cli(f"{INTAKE_COMMAND} {arguments}")
    assert result.exit_status == 2
    assert "inside the inbox" in result.stderr
    assert not Path("output").exists()


@pytest.mark.slow
def test_intake_rejects_swapped_inbox_and_output(run_cli):
    run_intake()
    before = set(Path("inbox").iterdir())
    assert "not an inbox" in run_cli("intake output --output inbox").stderr
    assert set(Path("inbox").iterdir()) == before


@pytest.mark.slow
def test_intake_message_names_contract_as_export_does(run_cli):
    contract_path = Path("contract.toml")
    contract_path.write_text(contract_path.read_text().replace('name = "contract"', 'name = "My board"'))
    save(anndata.read_h5ad("good.h5ad")[:, ::-1], Path("inbox/reversed.h5ad"))
    run_intake()
    run_cli("contract export contract.toml --output published")
    [published_path] = Path("published").glob("*.toml")
    assert f"-c {published_path.name} " in Path("output/receipts/reversed.h5ad.txt").read_text()
