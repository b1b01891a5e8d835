"""The overhead of a Dask cluster and of an inbox on S3, for each file: `make bench ONLY=cluster`. It needs `weed`."""

import os
import resource
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.benchmarks.season import BOARD, ensure_uploads
from tests.benchmarks.timing import DATA_DIRECTORY, ENVIRONMENT, print_row, print_table_header
from tests.submissions.servers import DaskCluster, S3Server, build_s3_environment, find_free_ports

WORKER_COUNT = 2
FILE_COUNTS = (8, 68)
LARGE_FILE_BYTES = 500_000_000
REPEAT_COUNT = 2


def read_cpu_seconds(processes):
    """Return the CPU time of `processes` themselves, and that of the children that they have waited for."""
    rows = [Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split() for process in processes]
    return [sum(int(row[index]) + int(row[index + 1]) for row in rows) / os.sysconf("SC_CLK_TCK") for index in (11, 13)]


def measure_intake(arguments, environment, cluster):
    """Return the minimum CPU time of a first run without SeaweedFS's, and that of the Dask processes alone."""

    def read_clocks():
        dask_seconds, supervisor_seconds = read_cpu_seconds([cluster.scheduler, *cluster.workers])
        return dask_seconds + supervisor_seconds + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), dask_seconds

    runs = []
    for _ in range(REPEAT_COUNT):
        with TemporaryDirectory(dir=DATA_DIRECTORY) as output_directory:
            options = f"{arguments} -c {BOARD} --jobs {WORKER_COUNT} --no-copies"
            command = [sys.executable, "-m", "vecheck", "intake", *options.split()]  # .venv-bench lacks the extra
            start_clocks = read_clocks()
            subprocess.run([*command, "-o", output_directory], env=environment, stdout=subprocess.DEVNULL, check=True)
            runs.append([end - start for start, end in zip(start_clocks, read_clocks(), strict=True)])
    return list(map(min, zip(*runs, strict=True)))


def write_inboxes(directory, s3_server):
    """Write an inbox for each of `FILE_COUNTS`, and one whose only file is refused as soon as it has been copied."""
    ensure_uploads("cluster", max(FILE_COUNTS), from_released=False)
    paths = sorted((DATA_DIRECTORY / "cluster/inbox").iterdir())
    for count in FILE_COUNTS:
        (directory / str(count)).mkdir()
        for path in paths[:count]:
            shutil.copy(path, directory / str(count))
            s3_server.put_object(f"bench/{count}/{path.name}", path.read_bytes())
    for name, size in (("tiny", 1000), ("large", LARGE_FILE_BYTES)):
        (directory / name).mkdir()
        (directory / name / "noise.h5ad").write_bytes(content := os.urandom(size))
        s3_server.put_object(f"bench/{name}/noise.h5ad", content)


def benchmark_cluster():
    DATA_DIRECTORY.mkdir(exist_ok=True)
    [port] = find_free_ports(1)
    environment = {name: value for name, value in ENVIRONMENT.items() if not name.startswith(("AWS_", "FSSPEC_"))}
    environment |= build_s3_environment(port)
    with (
        TemporaryDirectory(dir=DATA_DIRECTORY) as directory,
        closing(S3Server(Path(directory), port)) as s3_server,
        closing(DaskCluster(Path(directory), environment)) as cluster,
    ):
        cluster.ensure_workers(WORKER_COUNT)
        write_inboxes(Path(directory), s3_server)
        headers = ("Inbox", "Executor", "Each run", "Each file", "Of that, in Dask", "Each GB")
        print_table_header("intake, on a cluster and from S3", *headers)
        for inbox_name, inbox in (("directory", directory), ("S3", "s3://bench")):
            for executor_name, option in (("local", ""), ("Dask", f"--scheduler {cluster.address}")):
                few, many, tiny, large = (
                    measure_intake(f"{inbox}/{name} {option}", environment, cluster)
                    for name in (*FILE_COUNTS, "tiny", "large")
                )
                cpu_seconds, dask_seconds = ((many[i] - few[i]) / (FILE_COUNTS[1] - FILE_COUNTS[0]) for i in (0, 1))
                print_row(
                    inbox_name,
                    executor_name,
                    f"{few[0] - FILE_COUNTS[0] * cpu_seconds:.1f} s",
                    f"{cpu_seconds * 1000:.0f} ms",
                    f"{dask_seconds * 1000:.0f} ms" if option else "",
                    f"{(large[0] - tiny[0]) / LARGE_FILE_BYTES * 1e9:.1f} s",
                )
