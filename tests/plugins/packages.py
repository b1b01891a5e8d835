"""Install plug-in packages in temporary directories."""

import sys
from pathlib import Path
from textwrap import dedent

from tests.support import read_code_blocks, run_subprocess, write_contract
from vecheck.fixtures import Embryo

EMBRYO = Embryo(120, density=0.3)
IMPORT_LINE = "from vecheck.plugins import MetricInput, Submission, Violation, register_metric, register_rule\n"


def write_documented_package(directory):
    """Write the source of the package in docs/plugins.md."""
    (directory / "src/vecheck_mylab").mkdir(parents=True)
    (directory / "pyproject.toml").write_text(read_code_blocks("docs/plugins.md", "toml")[0])
    (directory / "src/vecheck_mylab/__init__.py").write_text(read_code_blocks("docs/plugins.md", "python")[0])
    return directory


def install_with_uv(site_directory, *requirements):
    options = ["--offline", "--no-cache", "--python", sys.executable, "--target", site_directory]
    result = run_subprocess(Path(sys.executable).with_name("uv"), "pip", "install", *options, *requirements)
    assert result.exit_status == 0, result.stderr


def write_distribution(site_directory, name, sources, entry_points, version="1.0"):
    """Write an installed distribution directly. `sources` maps relative paths to code, which gets `IMPORT_LINE`."""
    files = {path: IMPORT_LINE + dedent(source) for path, source in sources.items()}
    entry_lines = "".join(f"{entry_name} = {module}\n" for entry_name, module in entry_points.items())
    files[f"{name}.dist-info/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files[f"{name}.dist-info/entry_points.txt"] = f"[vecheck.plugins]\n{entry_lines}"
    for path, text in files.items():
        (site_directory / path).parent.mkdir(parents=True, exist_ok=True)
        (site_directory / path).write_text(text)


def format_rule_source(code, body="yield Violation('/', 'Found.')"):
    return f"@register_rule({code!r}, remedy='Fix it.')\ndef check(submission):\n    '''Finds it.'''\n    {body}\n"


def format_metric_source(body):
    return f"@register_metric('custom')\ndef compute(inputs):\n    '''Measures it.'''\n    {body}\n"


def write_plugin_contract(*plugin_names, metric=None, extra_toml="", name="contract"):
    if metric:
        extra_toml += f'[scoring.metrics]\n{metric} = {{ weight = 1.0, better = "lower" }}\n'
    path = write_contract(EMBRYO.genes, "T3:gata4", extra_toml, name)
    path.write_text(f"plugins = {list(plugin_names)}\n{path.read_text()}")
    return path


def make_prediction(cell_count=200, **obs_columns):
    adata = EMBRYO.sample(cell_count, knockout=0.6, seed=1)
    adata.obs = adata.obs.assign(**obs_columns)
    return adata
