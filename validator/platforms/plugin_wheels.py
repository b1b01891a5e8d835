"""Wheels of a contract's installed plug-ins, so that a bundle runs the code that made it without a package index."""

import re
from importlib import import_module, metadata
from pathlib import Path

from packaging.tags import parse_tag
from packaging.utils import canonicalize_name
from packaging.version import Version

from vecheck.platforms.wheel import pack_wheel, read_package_files
from vecheck.schemas import Contract, VecheckError
from vecheck.schemas.entry_points import find_entry_point

_METADATA_FILENAMES = ("METADATA", "WHEEL", "entry_points.txt")
# The installer writes these, and they name paths of the organiser's machine.
_INSTALLER_FILENAMES = {"RECORD", "INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json", "uv_build.json"}


def build_plugin_wheels(contract: Contract) -> dict[str, bytes]:
    """Build one reproducible wheel for each distribution that provides a plug-in of `contract`, by file name."""
    wheels = {}
    for name in sorted(contract.plugins):
        entry_point, distribution = find_entry_point(name)
        stem = f"{canonicalize_name(distribution.name).replace('-', '_')}-{Version(distribution.version)}"
        filename = f"{stem}-{_get_compatibility_tag(distribution)}.whl"
        files = _read_distribution_files(distribution, entry_point.module, f"{stem}.dist-info")
        wheels[filename] = pack_wheel(files, f"{stem}.dist-info")
    return wheels


def _get_compatibility_tag(distribution: metadata.Distribution) -> str:
    """Return the compressed tag set of the wheel that `distribution` was installed from."""
    lines = re.findall(r"^Tag: *(\S+)", distribution.read_text("WHEEL") or "", re.MULTILINE)
    if not (tags := [tag for line in lines for tag in parse_tag(line)]):
        raise VecheckError(
            f"A bundle includes {distribution.name}, but it has no wheel metadata. Reinstall it with pip."
        )
    parts = zip(*((tag.interpreter, tag.abi, tag.platform) for tag in tags), strict=True)
    return "-".join(".".join(sorted(set(part))) for part in parts)


def _read_distribution_files(
    distribution: metadata.Distribution, module_name: str, dist_info_directory: str
) -> dict[str, bytes]:
    """Read the installed files, except for scripts and bytecode. An editable install is read from its source tree."""
    installed_paths = {Path(str(path.locate())).resolve(): path for path in distribution.files or ()}
    if Path(import_module(module_name).__file__ or "").resolve() not in installed_paths:
        return read_package_files(module_name.partition(".")[0]) | {
            f"{dist_info_directory}/{name}": (distribution.read_text(name) or "").encode()
            for name in _METADATA_FILENAMES
        }
    files = {}
    for path, record in sorted(installed_paths.items()):
        root, *parts = record.parts
        if root.endswith(".dist-info"):
            if record.name not in _INSTALLER_FILENAMES:
                files["/".join([dist_info_directory, *parts])] = path.read_bytes()
        elif root != ".." and "__pycache__" not in record.parts:
            files[record.as_posix()] = path.read_bytes()
    return files
