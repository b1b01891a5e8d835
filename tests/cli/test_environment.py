"""Behavior with closed streams, full disks, other operating systems and CI."""

import errno
import os
import resource
import signal
import sys
from pathlib import Path

import pytest

import vecheck
from tests.support import VECHECK_COMMAND, run_subprocess
from vecheck.config.settings import ProjectSettings
from vecheck.schemas import text
from vecheck.submissions.store import acquire_file_lock

pytestmark = pytest.mark.usefixtures("heart_embryo")
CHECK_ARGUMENTS = ["check", "good.h5ad", "-c", "contract.toml"]


@pytest.mark.slow
@pytest.mark.parametrize("closed_descriptors", [(1,), (2,), (0, 1, 2)])
def test_closed_stream_keeps_exit_status(closed_descriptors):
    assert (
        run_subprocess(
            *VECHECK_COMMAND,
            *CHECK_ARGUMENTS,
            preexec_fn=lambda: [os.close(descriptor) for descriptor in closed_descriptors],
        ).exit_status
        == 0
    )


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


@pytest.mark.slow
@pytest.mark.parametrize(
    "command_line",
    ["fix good.h5ad -c contract.toml -o out.h5ad", "baseline wild-type good.h5ad -c contract.toml -o out.h5ad", "demo"],
)
def test_full_disk_exits_2_with_cause(command_line):
    original_paths = set(Path().iterdir())
    # Python would cache a .pyc that the limit truncated, and fail to load it later.
    result = run_subprocess(
        *VECHECK_COMMAND,
        *command_line.split(),
        preexec_fn=limit_file_size,
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert (result.exit_status, len(result.stderr.splitlines()), "Cannot write" in result.stderr) == (2, 1, True)
    assert set(Path().iterdir()) == original_paths


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_stdout_exits_2_with_cause():
    result = run_subprocess("sh", "-c", '"$@" > /dev/full', "sh", *VECHECK_COMMAND, *CHECK_ARGUMENTS)
    assert (result.exit_status, "No space left" in result.stderr, "Traceback" in result.stderr) == (2, True, False)


@pytest.mark.parametrize("debug", ["", "1"])
def test_internal_error_prints_traceback_only_in_debug_mode(monkeypatch, capsys, debug):
    monkeypatch.setenv("VECHECK_DEBUG", debug)
    monkeypatch.setattr("vecheck.profiling.collect.add_x_profile", None)
    assert vecheck.check("good.h5ad", "contract.toml").verdict == "unchecked"
    assert ("Traceback" in capsys.readouterr().err) == bool(debug)


def test_force_color_does_not_apply_to_output_file(run_cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    run_cli("metrics good.h5ad --target target.h5ad --reference reference.h5ad -c contract.toml -o out.txt")
    assert "\x1b" not in Path("out.txt").read_text()


def test_check_expands_globs(run_cli):
    reports = run_cli("check [g]*.h5ad i?le.h5ad none*.h5ad -c contract.toml --format json").json["files"]
    assert [file["path"] for file in reports] == ["good.h5ad", "idle.h5ad", "none*.h5ad"]


def test_format_command_line_quotes_for_windows(monkeypatch):
    monkeypatch.setattr(text, "os", type("Windows", (), {"name": "nt"}))
    assert (
        text.format_command_line(["fix", r"C:\out\a.h5ad", "my file's.h5ad"]) == 'fix C:\\out\\a.h5ad "my file\'s.h5ad"'
    )


def test_project_settings_directory_supports_other_drive(monkeypatch, tmp_path):
    def raise_cross_drive_error(_):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", raise_cross_drive_error)
        directory = ProjectSettings(tmp_path / "pyproject.toml").directory
    assert directory == tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    "command_line",
    [
        "score good.h5ad --target target.h5ad --wt reference.h5ad --subsample 0.5 -c contract.toml",
        "stage E9 -c T3:gata4",
        "rules",
        "contract list",
    ],
)
def test_output_is_encodable_in_cp1252(command_line):
    result = run_subprocess(
        *VECHECK_COMMAND, *command_line.split(), env=os.environ | {"PYTHONIOENCODING": "cp1252"}, encoding="cp1252"
    )
    assert (result.exit_status, result.stderr, "??" in result.stdout) == (0, "", False)


@pytest.mark.slow
def test_intake_suggests_wsl_without_fork():
    code = (
        "import os, sys; del os.fork; sys.modules.update(fcntl=None, resource=None); from vecheck.cli import run; run()"
    )
    result = run_subprocess(sys.executable, "-c", code, "intake", ".", "-o", "results")
    assert (result.exit_status, "WSL" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("error_number", "setting", "should_succeed"),
    [
        (errno.ENOSYS, None, True),
        (errno.ENOSYS, "TRUE", False),
        (errno.ENOLCK, None, False),
        (errno.ENOLCK, "FALSE", True),
    ],
)
def test_intake_follows_hdf5_file_locking_setting(run_cli, monkeypatch, error_number, setting, should_succeed):
    def raise_lock_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr("fcntl.flock", raise_lock_error)
    monkeypatch.setenv("HDF5_USE_FILE_LOCKING", setting or "")
    Path("inbox").mkdir()
    result = run_cli("intake inbox -o results")
    assert (result.exit_status, "HDF5_USE_FILE_LOCKING" in result.stderr) == (
        (0, False) if should_succeed else (2, True)
    )
    if should_succeed:
        with Path("good.h5ad").open() as file:
            acquire_file_lock(file, shared=True)


@pytest.mark.slow
@pytest.mark.parametrize("file_count", [8, 14])
def test_github_format_lists_every_file_in_first_ten_annotations(run_cli, file_count):
    names = [f"{index}.h5ad" for index in range(file_count)]
    for name in names:
        os.link("good.h5ad", name)
    annotations = [
        line
        for line in run_cli("check -c T3:gata4 --format github", *names).stdout.splitlines()
        if line.startswith("::error")
    ]
    assert len(annotations) > 10
    assert [name for name in names if name not in "".join(annotations[:10])] == []


def test_interrupt_that_becomes_another_error_exits_130():
    code = """
import signal, vecheck.cli.rules
def run_command(_):
    try:
        signal.raise_signal(signal.SIGTERM)
    except KeyboardInterrupt:
        pass
    raise TypeError
vecheck.cli.rules.run_command = run_command
vecheck.cli.run()
"""
    result = run_subprocess(sys.executable, "-c", code, "rules")
    assert (result.exit_status, "was interrupted" in result.stderr) == (130, True)
