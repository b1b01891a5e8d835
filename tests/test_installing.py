"""Installation outside the checkout: from a wheel, from a git URL, and through pre-commit."""

import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support import REPOSITORY_ROOT, read_code_blocks, run_subprocess
from vecheck.fixtures.demo import write_demo_files

UV = find_uv_bin()
PACKAGE_BY_DIRECTORY = {"validator": "vecheck", "schemas": "vecheck.schemas", "fixtures": "vecheck.fixtures"}


def run_git(*arguments, **options):
    result = run_subprocess("git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments, **options)
    assert result.exit_status == 0, result
    return result.stdout.strip()


@pytest.fixture
def repository(tmp_path):
    """Copy the working tree to a new git repository, and commit it."""
    for name in PACKAGE_BY_DIRECTORY:
        shutil.copytree(
            REPOSITORY_ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", ".pre-commit-hooks.yaml"):
        shutil.copy(REPOSITORY_ROOT / name, "source")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "source"]):
        run_git(*arguments, cwd="source")
    return tmp_path / "source"


def test_pyproject_lists_every_package():
    listed_packages = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    actual_packages = {
        ".".join([name, *path.parent.relative_to(REPOSITORY_ROOT / directory).parts])
        for directory, name in PACKAGE_BY_DIRECTORY.items()
        for path in (REPOSITORY_ROOT / directory).rglob("*.py")
    }
    assert set(listed_packages) == actual_packages


@pytest.fixture
def unsupported_python():
    """A Python newer than the supported one, resolved outside the checkout and its .python-version."""
    result = run_subprocess(UV, "python", "find", "--system", "--no-project", ">=3.15")
    if result.exit_status:
        pytest.skip("no Python 3.15 or later is installed")
    return result.stdout.strip()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_readme_install_command_installs_working_cli(repository, source, tmp_path, monkeypatch):
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        assert (
            run_subprocess(
                UV, "build", "--wheel", "--python", sys.executable, "--out-dir", "dist", repository
            ).exit_status
            == 0
        )
        [requirement] = Path("dist").glob("*.whl")
    monkeypatch.setenv("UV_TOOL_DIR", str(tmp_path / "tools"))
    monkeypatch.setenv("UV_TOOL_BIN_DIR", str(tmp_path / "bin"))
    [install_command] = [block for block in read_code_blocks("README.md", "sh") if block.startswith("uv tool install")]
    result = run_subprocess(UV, *install_command.split()[1:-1], requirement)
    assert result.exit_status == 0, result
    write_demo_files(tmp_path)
    for command in ("check good.h5ad -c T3:gata4", "explainer --output page.html"):
        result = run_subprocess("bin/vecheck", *command.split())
        assert result.exit_status == 0, result


@pytest.mark.slow
def test_pip_on_unsupported_python_names_supported_version(repository, unsupported_python):
    result = run_subprocess(
        sys.executable, "-m", "pip", "--python", unsupported_python, "install", "--dry-run", repository
    )
    assert (result.exit_status, "'==3.14.*'" in result.stderr, "h5py" in result.stdout) == (1, True, False), result


def test_project_files_agree_on_python_version():
    version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    assert (
        tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
        == f"=={version}.*"
    )
    assert (REPOSITORY_ROOT / ".pre-commit-hooks.yaml").read_text().count(f"language_version: python{version}\n") == 2
    assert f"--python {version} ." in (REPOSITORY_ROOT / "README.md").read_text()


@pytest.mark.slow
def test_pre_commit_hooks_check_staged_and_configured_files(repository, unsupported_python, tmp_path, monkeypatch):
    config = read_code_blocks("docs/pre-commit.md", "yaml")[0].replace("VECHECK_REPOSITORY", str(repository))
    config = config.replace("VECHECK_COMMIT", repr(run_git("rev-parse", "HEAD", cwd=repository)))
    (tmp_path / "project/out").mkdir(parents=True)
    write_demo_files(tmp_path)
    monkeypatch.chdir("project")
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "hooks"))
    monkeypatch.setenv("PIP_COMPILE", "false")  # compiling every dependency would double the test's time
    Path(".pre-commit-config.yaml").write_text(config)
    Path(".gitignore").write_text("out/")
    Path("pyproject.toml").write_text('[tool.vecheck]\ncontract = "T3:gata4"\npaths = { "out/*.h5ad" = "T3:bcatenin" }')
    run_git("init")

    def run_hooks():
        run_git("add", ".")
        return run_subprocess(UV, "tool", "run", "--python", unsupported_python, "pre-commit", "run")

    shutil.copy("../good.h5ad", "staged.h5ad")
    result = run_hooks()
    assert (result.exit_status, "matches no file" in result.stdout) == (0, True), result
    shutil.copy("../broken.h5ad", "out/ignored.h5ad")
    result = run_hooks()
    assert (result.exit_status, "INVALID  out/ignored.h5ad  (T3:bcatenin)" in result.stdout) == (1, True)
    Path("out/ignored.h5ad").replace("staged.h5ad")
    result = run_hooks()
    assert (result.exit_status, "INVALID  staged.h5ad  (T3:gata4)" in result.stdout) == (1, True)
