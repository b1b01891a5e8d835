"""A real Dask cluster and a real S3 server (SeaweedFS) on the loopback interface, for tests and benchmarks."""

import http.client
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from urllib.parse import quote

HOST = "127.0.0.1"
ACCESS_KEY = "dummy-access-key"
SECRET_KEY = "dummy-secret-key"
_DASK_COMMAND = [sys.executable, "-m", "dask"]
_DASK_LOOPBACK_OPTIONS = ["--host", HOST, "--no-dashboard", "--dashboard-address", f"{HOST}:0"]
_DASK_ENVIRONMENT = {  # an idle process then takes almost no CPU time
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "10s",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL": "10s",
}
_WEED_SERVICES = ("s3", "filer", "master", "volume")
_WEED_LISTENERS = [f"{service}.port{suffix}" for service in _WEED_SERVICES for suffix in ("", ".grpc")]


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def wait_until(condition, interval_seconds=0.001):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(interval_seconds)
    return value


def build_s3_environment(port):
    """Return the variables that confine an S3 client to the local server, with dummy credentials."""
    return {
        **dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"), f"http://{HOST}:{port}"),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), HOST),
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextmanager
def run_server(command, log_path, environment):
    """Run `command` in the directory of `log_path`, and kill it on exit."""
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, cwd=log_path.parent, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


class DaskCluster:
    """A scheduler and its workers. Each worker is one process with one thread, and logs to `directory`."""

    def __init__(self, directory, environment):
        [port] = find_free_ports(1)
        self.address = f"tcp://{HOST}:{port}"
        self.directory = directory
        self.workers = []
        self._environment = environment | _DASK_ENVIRONMENT
        self._stack = ExitStack()
        self.scheduler = self._start_process("scheduler", "scheduler", "--port", str(port))

    def _start_process(self, name, *arguments):
        command = [*_DASK_COMMAND, *arguments, *_DASK_LOOPBACK_OPTIONS]
        return self._stack.enter_context(run_server(command, self.directory / f"{name}.log", self._environment))

    def ensure_workers(self, count):
        """Start workers until `count` are alive, wait until they have registered, and return them."""
        names = []
        while sum(worker.poll() is None for worker in self.workers) < count:
            names.append(f"worker-{len(self.workers)}")
            options = ["--nthreads", "1", "--no-nanny", "--local-directory", str(self.directory / names[-1])]
            self.workers.append(self._start_process(names[-1], "worker", self.address, *options))
        wait_until(lambda: all("Registered to" in (self.directory / f"{name}.log").read_text() for name in names), 0.05)
        return [worker for worker in self.workers if worker.poll() is None]

    def close(self):
        self._stack.close()


class S3Server:
    """SeaweedFS with its S3 gateway on `port`. Objects are written through its filer, which needs no signature."""

    def __init__(self, directory: Path, port):
        ports = dict(zip(_WEED_LISTENERS, [port, *find_free_ports(len(_WEED_LISTENERS) - 1)], strict=True))
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "intake", "credentials": credentials, "actions": ["Read", "List"]}
        (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [
            *("weed", "server", "-s3", "-s3.config=s3.json", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}"),
            *("-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=1000", "-volume.max=20"),
            *("-volume.minFreeSpace=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *("-master.raftHashicorp", "-master.raftBootstrap", "-master.electionTimeout=1s"),
            "-filer.saveToFilerLimit=1000000",  # a write to the first volume waits over 10 s for its server
            *(f"-{name}={number}" for name, number in ports.items()),
        ]
        self._filer_port = ports["filer.port"]
        with ExitStack() as stack:
            for service in _WEED_SERVICES:  # weed has no option for these paths
                socket_path = Path(f"/tmp/seaweedfs-{service}-grpc-{ports[f'{service}.port.grpc']}.sock")
                stack.callback(socket_path.unlink, missing_ok=True)
            self.process = stack.enter_context(run_server(command, directory / "weed.log", os.environ))
            wait_until(lambda: self._is_listening(port), 0.05)
            self._stack = stack.pop_all()

    def _is_listening(self, port):
        assert self.process.poll() is None, "weed has exited; see weed.log"
        with socket.socket() as connection:
            return connection.connect_ex((HOST, port)) == 0

    def _send_request(self, method, path, content=None):
        with closing(http.client.HTTPConnection(HOST, self._filer_port)) as connection:
            connection.request(method, quote(f"/buckets/{path}"), content)
            response = connection.getresponse()
            assert response.status < 300, response.read()

    def put_object(self, path, content):
        self._send_request("PUT", path, content)

    def delete_object(self, path):
        self._send_request("DELETE", path)

    def close(self):
        self._stack.close()
