import sys

import pytest

from tests.platforms.simulators import SIMULATORS
from tests.support import run_subprocess
from vecheck.platforms.registry import list_platform_names, load_platform


def test_list_platform_names_matches_simulators():
    assert list_platform_names() == sorted({name.partition("-")[0] for name in SIMULATORS})


def test_list_platform_names_imports_no_heavy_library():
    code = (
        "import sys; from vecheck.platforms.registry import list_platform_names; list_platform_names(); "
        "print(sorted({'jinja2', 'numpy', 'pydantic'} & set(sys.modules)))"
    )
    assert run_subprocess(sys.executable, "-c", code).stdout == "[]\n"


@pytest.mark.parametrize("name", list_platform_names())
def test_load_platform_returns_matching_name_and_formattable_steps(name):
    platform = load_platform(name)
    assert platform.name == name
    assert [step.format(image="team/image:1") for step in platform.next_steps]


@pytest.mark.parametrize("name", ["absent", "bundle", "common"])
def test_load_platform_rejects_unknown_name(name):
    with pytest.raises(ValueError, match=f"codabench.*got '{name}'"):
        load_platform(name)
