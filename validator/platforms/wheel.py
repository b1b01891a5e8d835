"""A wheel of the running vecheck, which no package index provides, and the pinned versions of its dependencies."""

import base64
import hashlib
import io
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from vecheck.defaults import __version__
from vecheck.schemas import VecheckError
from vecheck.schemas.entry_points import find_entry_point

WHEEL_FILENAME = f"vecheck-{__version__}-py3-none-any.whl"
_PACKAGES = ("vecheck", "vecheck.schemas", "vecheck.fixtures")  # separate directories in a source checkout
_DIST_INFO_DIRECTORY = f"vecheck-{__version__}.dist-info"
_WHEEL_METADATA = "Wheel-Version: 1.0\nGenerator: vecheck\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def _get_vecheck_distribution() -> metadata.Distribution:
    try:
        return metadata.distribution("vecheck")
    except metadata.PackageNotFoundError:
        raise VecheckError("A bundle pins the installed vecheck, but it is not installed. Use pip install.") from None


def _list_requirements(distribution: metadata.Distribution) -> list[Requirement]:
    """List the requirements that belong to no extra. Markers are not evaluated, as the image may be another system."""
    requirements = map(Requirement, distribution.requires or ())
    return [requirement for requirement in requirements if "extra ==" not in str(requirement.marker)]


def build_pip_constraints(plugin_names: Iterable[str] = ()) -> str:
    """Pin each installed transitive dependency of vecheck and the plug-ins, in the format of a pip constraints file.

    A constraint installs nothing, so pins that apply only to another operating system are harmless.
    """
    versions: dict[str, str] = {}
    pending_requirements = _list_requirements(_get_vecheck_distribution())
    for plugin_name in plugin_names:
        pending_requirements += _list_requirements(find_entry_point(plugin_name)[1])
    while pending_requirements:
        name = canonicalize_name(pending_requirements.pop().name)
        if name not in versions:
            with suppress(metadata.PackageNotFoundError):
                distribution = metadata.distribution(name)
                versions[name] = Version(distribution.version).public  # package indexes have no local versions
                pending_requirements += _list_requirements(distribution)
    return "".join(f"{name}=={version}\n" for name, version in sorted(versions.items()))


def read_package_files(*packages: str) -> dict[str, bytes]:
    """Read the files of each package or top-level module, by their paths in a wheel."""
    files = {}
    for package in packages:
        module = import_module(package)
        if not hasattr(module, "__path__"):
            files[Path(str(module.__file__)).name] = Path(str(module.__file__)).read_bytes()
            continue
        directory = Path(module.__path__[0])
        for path in directory.rglob("*"):
            parts = path.relative_to(directory).parts
            if path.is_file() and not any(part == "__pycache__" or part.startswith(".") for part in parts):
                files["/".join([*package.split("."), *parts])] = path.read_bytes()
    return dict(sorted(files.items()))


def _build_dist_info_files(distribution: metadata.Distribution) -> dict[str, bytes]:
    headers = [
        "Metadata-Version: 2.1",
        "Name: vecheck",
        f"Version: {__version__}",
        f"Requires-Python: {distribution.metadata['Requires-Python']}",
        *(f"Requires-Dist: {requirement}" for requirement in _list_requirements(distribution)),
    ]
    return {
        f"{_DIST_INFO_DIRECTORY}/METADATA": "".join(f"{header}\n" for header in headers).encode(),
        f"{_DIST_INFO_DIRECTORY}/WHEEL": _WHEEL_METADATA.encode(),
        f"{_DIST_INFO_DIRECTORY}/entry_points.txt": (distribution.read_text("entry_points.txt") or "").encode(),
    }


def _format_record_line(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"


def _build_zip_archive(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def build_wheel() -> bytes:
    """Build a wheel of the running code. The build is reproducible: identical sources give identical bytes."""
    files = read_package_files(*_PACKAGES) | _build_dist_info_files(_get_vecheck_distribution())
    return pack_wheel(files, _DIST_INFO_DIRECTORY)


def pack_wheel(files: dict[str, bytes], dist_info_directory: str) -> bytes:
    """Return a wheel of `files`, with their RECORD."""
    record_path = f"{dist_info_directory}/RECORD"
    record = "".join(_format_record_line(name, content) for name, content in files.items()) + f"{record_path},,\n"
    return _build_zip_archive(files | {record_path: record.encode()})
