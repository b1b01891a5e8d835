"""Intake on a Dask cluster, and with an inbox on S3. Each slow test does several things, as servers are expensive."""

import hashlib
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import anndata
import pytest

import vecheck
from tests.submissions.servers import (
    ACCESS_KEY,
    HOST,
    SECRET_KEY,
    DaskCluster,
    S3Server,
    build_s3_environment,
    find_free_ports,
    wait_until,
)
from tests.support import run_subprocess, write_contract
from vecheck.fixtures import Embryo, save
from vecheck.hdf5.errors import ReadError
from vecheck.schemas import VecheckError
from vecheck.submissions import dask_session
from vecheck.submissions.jobs import RemoteObject

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="requires /proc")

EMBRYO = Embryo(60, density=0.3)
# This path resolves to another directory in a Dask worker, as it would on a machine without a shared file system.
UNSHARED_DIRECTORY = Path("/proc/self/cwd")
SCORING_OPTIONS = {
    "target": UNSHARED_DIRECTORY / "target.h5ad",
    "reference": UNSHARED_DIRECTORY / "reference.h5ad",
    "subsample": 1,
    "wait": 0,
}
LISTING_PAGE_SIZE = 1000


@pytest.fixture(scope="module")
def s3_port():
    """Confine every S3 client of this process and its children to one loopback port, and return that port."""
    [port] = find_free_ports(1)
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        for name, value in build_s3_environment(port).items():
            monkeypatch.setenv(name, value)
        yield port


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3_port):
    with closing(DaskCluster(tmp_path_factory.mktemp("dask"), dict(os.environ))) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory, s3_port):
    if not shutil.which("weed"):
        pytest.skip("weed, the SeaweedFS server, is not on PATH")
    with closing(S3Server(tmp_path_factory.mktemp("weed"), s3_port)) as server:
        yield server


@pytest.fixture
def uploads():
    """Write a board and an inbox, and return the content of each upload by name, in arrival order."""
    Path("inbox/team").mkdir(parents=True)
    save(EMBRYO.sample(300, 10.5), Path("target.h5ad"))
    save(EMBRYO.sample(200, 9.5), Path("reference.h5ad"))
    write_contract(EMBRYO.genes, extra_toml='[severity]\nreleased-copy = "warning"\nfile-repeat = "warning"')
    prediction = EMBRYO.sample(120, 10.4, seed=1)
    save(prediction, Path("inbox/a.h5ad"))
    save(prediction[:20:-1].copy(), Path("inbox/copy.h5ad"))
    save(anndata.read_h5ad("target.h5ad")[::2].copy(), Path("inbox/leak.h5ad"))
    shutil.copy("reference.h5ad", "inbox/released.h5ad")
    shutil.copy("inbox/a.h5ad", "inbox/team/repeat \x1b%2F+é.h5ad")
    Path("inbox/truncated.h5ad").write_bytes(Path("inbox/a.h5ad").read_bytes()[:9000])
    return {str(path.relative_to("inbox")): path.read_bytes() for path in sorted(Path("inbox").rglob("*.h5ad"))}


def run_intake(inbox, output, **options):
    return vecheck.intake(inbox, output, "contract.toml", **options)


def read_output(directory, result):
    """Return everything in a result and in its output directory, except for the times."""
    times = {"received_at": None, "checked_at": None}
    return {
        "files": [file.model_dump() | times for file in result.files],
        "notes": result.notes,
        "receipts": {
            path.name: json.loads(path.read_text()) | times for path in Path(directory).glob("receipts/*.json")
        },
        **{
            pattern: {path.name: path.read_bytes() for path in Path(directory).glob(pattern)}
            for pattern in ("receipts/*.txt", ".state/sketches/*", ".state/metrics/*")
        },
    }


def list_child_pids(pid):
    pids = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        try:
            pids += map(int, path.read_text().split())
        except OSError:  # the thread has exited
            continue
    return pids


def list_supervisor_pids(worker):
    return list_child_pids(worker.pid)


def kill_during_job(worker):
    [supervisor_pid] = wait_until(lambda: list_supervisor_pids(worker), 0.02)
    wait_until(lambda: list_child_pids(supervisor_pid), 0.005)
    worker.kill()
    worker.wait()


def get_messages(result):
    return {file.path: file.findings[0].message for file in result.files if file.verdict == "unchecked"}


@pytest.mark.slow
def test_intake_from_s3_matches_local_run(s3_server, cluster, uploads, monkeypatch, run_cli):
    from vecheck.submissions import remote_inbox

    for index in range(LISTING_PAGE_SIZE + 1):  # they are ignored, and push every upload to the second page
        s3_server.put_object(f"season/inbox/{index}.part", b"")
    for name, content in uploads.items():
        s3_server.put_object(f"season/inbox/{name}", content)
    s3_server.put_object("season/inbox2/other.h5ad", b"outside the inbox")
    cluster.ensure_workers(1)
    expected = read_output("local", run_intake("inbox", "local", **SCORING_OPTIONS))
    result = run_intake("s3://season/inbox", "output", scheduler=cluster.address, **SCORING_OPTIONS)
    assert read_output("output", result) == expected

    job_counts = []
    result = run_intake("s3://season/inbox/", "output", progress=lambda _, count: job_counts.append(count))
    assert (job_counts, len(result.files)) == ([], len(uploads))  # no job, so no download

    for name in ("replaced", "removed", "stable"):
        s3_server.put_object(f"season/race/{name}.h5ad", uploads["a.h5ad"])
    list_uploads = remote_inbox.RemoteInbox.list_uploads

    def list_then_modify(inbox):
        signatures = list_uploads(inbox)
        s3_server.put_object("season/race/replaced.h5ad", uploads["copy.h5ad"])
        s3_server.delete_object("season/race/removed.h5ad")
        return signatures

    with monkeypatch.context() as patch:
        patch.setattr(remote_inbox.RemoteInbox, "list_uploads", list_then_modify)
        result = run_intake("s3://season/race", "race")
    assert {file.path: (file.verdict, file.sha256) for file in result.files} == {
        "removed.h5ad": ("unchecked", None),
        "replaced.h5ad": ("valid", hashlib.sha256(uploads["copy.h5ad"]).hexdigest()),
        "stable.h5ad": ("valid", hashlib.sha256(uploads["a.h5ad"]).hexdigest()),
    }

    monkeypatch.setattr(remote_inbox, "_DOWNLOAD_CHUNK_BYTES", 10_000)
    for modify_object, cause in (
        (lambda path: s3_server.put_object(path, uploads["a.h5ad"][::-1]), "changed while it was being read"),
        (s3_server.delete_object, "does not exist"),
    ):
        _, chunks = remote_inbox.open_remote_object(RemoteObject("s3://season/race", "stable.h5ad"))
        next(chunks)
        modify_object("season/race/stable.h5ad")
        with pytest.raises(ReadError, match=cause):
            list(chunks)

    assert run_intake("s3://season/unused", "empty").notes[-1] == "The inbox is empty."
    errors = [run_cli(f"intake {url} -o failed").stderr for url in ("s3://absent/inbox", "s3://season/inbox/a.h5ad")]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{SECRET_KEY}-wrong")
    errors.append(run_cli("intake s3://season/inbox -o failed").stderr)
    for error, cause in zip(errors, ("does not exist", "is a file", "denied access"), strict=True):
        assert cause in error
    with pytest.raises(ReadError, match="denied access"):
        remote_inbox.open_remote_object(RemoteObject("s3://season/inbox", "a.h5ad"))

    paths = [*Path().rglob("*"), *cluster.directory.glob("*.log")]
    written_bytes = b"".join(path.read_bytes() for path in paths if path.is_file()) + "".join(errors).encode()
    assert [key for key in (ACCESS_KEY, SECRET_KEY) if key.encode() in written_bytes] == []


@pytest.mark.slow
def test_intake_on_cluster_matches_local_run_despite_lost_worker(cluster, uploads, monkeypatch):
    from vecheck.submissions import dask_executor

    monkeypatch.setattr(dask_executor, "_TRANSFER_CHUNK_BYTES", 30_000)
    local_result = run_intake("inbox", "local", **SCORING_OPTIONS)
    files = {file.path: file for file in local_result.files}
    assert files["copy.h5ad"].similar_to == "a.h5ad"
    assert files["leak.h5ad"].target_cells > 0.9
    assert "released-copy" in files["released.h5ad"].private_codes

    survivor, victim = cluster.ensure_workers(2)
    supervisor_pids = set()
    target_copies = set()

    def inspect_survivor(*_):
        supervisor_pids.update(list_supervisor_pids(survivor))
        target_copies.update(cluster.directory.rglob("target.h5ad"))

    with ThreadPoolExecutor(1) as executor:
        kill_future = executor.submit(kill_during_job, victim)
        result = run_intake("inbox", "output", scheduler=cluster.address, progress=inspect_survivor, **SCORING_OPTIONS)
        kill_future.result()
    assert read_output("output", result) == read_output("local", local_result)
    assert len(supervisor_pids) == 1  # so the ground truth was prepared once
    assert list_supervisor_pids(survivor) == []
    assert sorted(path.exists() for path in target_copies) == [False, True]  # only the killed worker left its copy

    result = run_intake("inbox", "limited", scheduler=cluster.address, timeout=1e-6)
    assert ["time limit" in message for message in get_messages(result).values()] == [True] * len(uploads)

    options = SCORING_OPTIONS | {"target": UNSHARED_DIRECTORY / "contract.txt"}
    with pytest.raises(VecheckError, match=r"The target /proc/self/cwd/contract\.txt cannot be used"):
        run_intake("inbox", "failed", scheduler=cluster.address, **options)
    with pytest.raises(VecheckError, match=r"The worker tcp://.* cannot be used.*inbox: No such file"):
        run_intake(UNSHARED_DIRECTORY / "inbox", "failed", scheduler=cluster.address)
    with monkeypatch.context() as patch:
        patch.setattr(dask_executor, "__version__", "99.0")
        with pytest.raises(VecheckError, match=rf"The worker tcp://.* has vecheck {vecheck.__version__}, not 99\.0"):
            run_intake("inbox", "failed", scheduler=cluster.address)
    assert list(Path("failed/receipts").iterdir()) == []

    shutil.copytree("inbox", cluster.directory / "inbox")  # the same names and bytes, but other files
    result = run_intake(UNSHARED_DIRECTORY / "inbox", "unshared", scheduler=cluster.address, wait=0)
    assert ["differs on the worker" in message for message in get_messages(result).values()] == [True] * len(uploads)

    survivor.kill()
    survivor.wait()
    monkeypatch.setattr(dask_executor, "_NO_WORKER_TIMEOUT_SECONDS", 0)
    with pytest.raises(VecheckError, match="no usable worker"):
        run_intake("inbox", "failed", scheduler=cluster.address)


def test_worker_session_deletes_target_if_client_never_closes_it(monkeypatch):
    monkeypatch.setattr(dask_session, "_IDLE_CHECK_INTERVAL_SECONDS", 0.001)
    session = dask_session.WorkerSession("run", ".")
    session.append_chunk(Path("/data/target.h5ad"), b"cells")
    [path] = Path().rglob("target.h5ad")
    monkeypatch.setattr(dask_session, "_IDLE_TIMEOUT_SECONDS", 0)
    wait_until(lambda: not path.exists())


@pytest.mark.slow
def test_intake_never_downloads_ambiguous_keys(monkeypatch):
    """SeaweedFS normalizes such keys, but Amazon S3 stores them as they are, like fsspec's in-memory file system."""
    from fsspec.implementations.memory import MemoryFileSystem

    ambiguous_keys = ["../target.h5ad", "/etc/a.h5ad", "a//b.h5ad", "a/./b", "a\\..\\b", "..", "b.h5ad?versionId=1"]
    ignored_keys = ["directory/", ".hidden/a.h5ad", "__MACOSX/a.h5ad", "a.h5ad.part"]
    entries = [
        {"name": f"/inbox/{key}", "size": 1, "type": "file"}
        for key in (*ambiguous_keys, *ignored_keys, "a.zarr/X/0", "a.zarr/zarr.json")
    ]
    monkeypatch.setattr(MemoryFileSystem, "find", lambda *_, **__: {entry["name"]: entry for entry in entries})
    messages = get_messages(vecheck.intake("memory://inbox", "nested/output", "T3:gata4"))
    assert messages.keys() == {*ambiguous_keys, "a.zarr"}
    assert all("may resolve to another object" in messages[key] for key in ambiguous_keys)
    assert list(Path("nested").iterdir()) == [Path("nested/output")]
    assert len(list(Path("nested/output/receipts").iterdir())) == 2 * len(messages)


@pytest.mark.slow
def test_intake_reports_unreachable_scheduler_and_keeps_arrival_times(uploads, run_cli):
    import dask

    [port] = find_free_ports(1)
    with dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        result = run_cli(f"intake inbox -o output -c contract.toml --scheduler tcp://{HOST}:{port}")
    assert result.exit_status == 2
    assert result.stderr.startswith(f"vecheck: Cannot connect to the scheduler tcp://{HOST}:{port}")
    assert "--scheduler is its address" in result.stderr
    assert len(json.loads(Path("output/.state/arrivals.json").read_text())) == len(uploads)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("s3://key:hun/ter2@bucket/inbox -o output", "password or a query"),
        ("s3://bucket/inbox?token=hunter2 -o output", "password or a query"),
        (f". -o ../output --scheduler tcp://user:hunter2@{HOST}:1", "--scheduler contains a password"),
        (". -o ../output --scheduler ''", "--scheduler is empty"),
        ("simplecache::memory://inbox -o output", "chained URL"),
        ("unknown://inbox -o output", "fsspec implementation of unknown://"),
        (". -o memory://output", "--output must be a directory on this machine"),
        ("file://absent -o output", "is not a directory"),
    ],
)
def test_intake_rejects_unusable_address_without_quoting_credentials(s3_port, run_cli, arguments, cause):
    result = run_cli(f"intake {arguments}")
    assert (result.exit_status, cause in result.stderr, "ter2" in result.stderr) == (2, True, False)


@pytest.mark.parametrize(
    ("package_name", "arguments"), [("fsspec", "memory://inbox"), ("distributed", f". --scheduler {HOST}:1")]
)
def test_intake_names_missing_extra(monkeypatch, run_cli, package_name, arguments):
    monkeypatch.setitem(sys.modules, package_name, None)
    assert f"package {package_name}. Install the extra vecheck[cluster]" in run_cli(f"intake {arguments} -o out").stderr


@pytest.mark.slow
def test_local_intake_imports_no_cluster_package():
    Path("inbox").mkdir()
    save(EMBRYO.sample(50, 10.4), Path("inbox/a.h5ad"))
    write_contract(EMBRYO.genes)
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}  # the supervisor inherits it
    command = "intake inbox -o output -c contract.toml"
    result = run_subprocess(sys.executable, "-m", "vecheck", *command.split(), env=environment)
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert result.exit_status == 0
    assert packages & {"vecheck", "dask", "distributed", "fsspec", "s3fs"} == {"vecheck"}
