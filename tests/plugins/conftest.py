import importlib
import sys

import pytest

from tests.plugins.packages import EMBRYO, install_with_uv, write_distribution, write_documented_package
from vecheck import plugin_loader
from vecheck.fixtures import save


@pytest.fixture(autouse=True)
def site_directory(tmp_path, monkeypatch):
    """An empty directory on sys.path. The plug-ins that a test loaded are unloaded after it."""
    (directory := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(directory)
    yield directory
    plugin_loader._load_plugin.cache_clear()
    for name in [name for name in sys.modules if name.startswith(("vecheck_mylab", "lab_"))]:
        del sys.modules[name]


@pytest.fixture
def install_plugin(site_directory):
    """Return a function that installs `source` as the module `lab_NAME`, with the entry point NAME."""

    def install_plugin(source, name="lab", version="1.0"):
        write_distribution(site_directory, f"lab_{name}", {f"lab_{name}.py": source}, {name: f"lab_{name}"}, version)
        importlib.invalidate_caches()

    return install_plugin


@pytest.fixture(scope="session")
def documented_site_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("documented")
    install_with_uv(directory / "site", write_documented_package(directory / "mylab"))
    return directory / "site"


@pytest.fixture
def documented_plugin(documented_site_directory, monkeypatch):
    """Make the package of docs/plugins.md, `mylab`, importable."""
    monkeypatch.syspath_prepend(documented_site_directory)


@pytest.fixture(scope="session")
def ground_truth(tmp_path_factory):
    """The paths of a target and a reference, as keyword arguments. Their obs['first_gene'] repeats a column of X."""
    directory = tmp_path_factory.mktemp("ground_truth")
    stages = {"target": EMBRYO.sample(600, knockout=1), "reference": EMBRYO.sample(500)}
    for adata in stages.values():
        adata.obs["first_gene"] = adata.X[:, 0].toarray().ravel()
    return {role: save(adata, directory / f"{role}.h5ad", "csc") for role, adata in stages.items()}
