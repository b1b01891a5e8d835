import shlex
import shutil

import pytest
from hypothesis import HealthCheck, settings

from tests.submissions.fork_server import ForkedSupervisor
from tests.support import CommandResult, write_contract
from vecheck.cli import main
from vecheck.fixtures import Embryo, save

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "new_page" in item.fixturenames:
            item.add_marker(pytest.mark.browser)


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    """Run each test in an empty working directory, with an empty gene panel store."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VECHECK_HOME", str(tmp_path / ".home"))
    monkeypatch.delenv("FORCE_COLOR", raising=False)


@pytest.fixture(autouse=True)
def fork_supervisors(monkeypatch):
    monkeypatch.setattr("vecheck.submissions.isolation.Popen", ForkedSupervisor)


@pytest.fixture(autouse=True)
def limit_default_threads(request, monkeypatch):
    """xdist fills the cores, so more threads only contend. A test with the marker `threaded` gets the usual number."""
    if not request.node.get_closest_marker("threaded"):
        monkeypatch.setattr("vecheck.threads._MAX_THREADS", 1)


@pytest.fixture
def run_cli(capsys):
    def run_cli(command_line, *extra_arguments):
        try:
            exit_status = main([*shlex.split(command_line), *map(str, extra_arguments)])
        except SystemExit as error:
            exit_status = error.code
        result = CommandResult(exit_status, *capsys.readouterr())
        assert "internal error" not in result.stderr
        return result

    return run_cli


@pytest.fixture(scope="session")
def heart_embryo_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("heart_embryo")
    embryo = Embryo(120, density=0.3)
    save(embryo.sample(900, 10.5), directory / "target.h5ad", "csc")
    save(embryo.sample(700, 9.5), directory / "reference.h5ad", "dense")
    save(embryo.sample(400, 10.3), directory / "good.h5ad")
    save(embryo.sample(400, 9.5, seed=1), directory / "idle.h5ad")
    return embryo, directory


@pytest.fixture
def heart_embryo(heart_embryo_template, tmp_path):
    """Write a small T2 contract.toml, target.h5ad, reference.h5ad, and the predictions good.h5ad and idle.h5ad."""
    embryo, directory = heart_embryo_template
    for name in ("target.h5ad", "reference.h5ad", "good.h5ad", "idle.h5ad"):
        shutil.copyfile(directory / name, tmp_path / name)
    write_contract(embryo.genes, "T2:heart:val_extrap")
    return embryo
