"""The interface that a platform module implements, and its lookup by name.

A platform is a module `vecheck.platforms.<name>` that defines `PLATFORM`, plus a directory `templates/<name>/`.
`vecheck platform --help` imports this module, so it must not load numpy, pydantic or a platform module.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vecheck.platforms.board import BoardConfig

type ExtraFileBuilder = Callable[[BoardConfig], Mapping[str, bytes]]


@dataclass(frozen=True, kw_only=True)
class Platform:
    """The platform-specific parts of a bundle, other than its templates.

    Attributes:
        name: The name of the module, of the template directory and of the command-line choice.
        next_steps: Instructions for the organiser, as format strings. `{image}` is the name of the Docker image.
        ground_truth_directory: The directory of the ground truth archive, relative to the bundle.
        upload_instructions: Markdown on the platform's own upload restrictions, for the participants' guide.
        build_extra_files: Returns the files that are not rendered from templates, keyed by path in the bundle. They
            are public, so it receives the board configuration without the organiser's anchors.
    """

    name: str
    next_steps: tuple[str, ...]
    ground_truth_directory: str = "."
    upload_instructions: str = ""
    build_extra_files: ExtraFileBuilder = lambda board_config: {}


def list_platform_names() -> list[str]:
    """List the modules of this package that have a template directory, sorted, without importing them."""
    package_directory = Path(__file__).parent
    module_names = (path.stem for path in package_directory.glob("*.py"))
    return sorted(name for name in module_names if (package_directory / "templates" / name).is_dir())


def load_platform(name: str) -> Platform:
    """Import the platform module `name` and return its `PLATFORM`. Raise ValueError if there is no such platform."""
    names = list_platform_names()
    if name not in names:
        raise ValueError(f"`name` must be one of {', '.join(names)}, got {name!r}")
    platform: Platform = import_module(f"vecheck.platforms.{name}").PLATFORM
    return platform
