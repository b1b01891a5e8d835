"""Atomic file writing, and guards against overwriting inputs or user files."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vecheck.fileio.recognition import OutputKind, is_hdf5_file, is_replaceable_output
from vecheck.schemas import VecheckError

_HDF5_KINDS = ("fix", "baseline", "demo")


def require_safe_output_path(
    output_path: Path,
    kind: OutputKind,
    input_paths: Iterable[str | os.PathLike[str] | None] = (),
    *,
    force: bool = False,
) -> None:
    """Raise `VecheckError` unless an output of this `kind` may be written to `output_path`.

    Call it before any expensive work. `force` never permits replacing an input, or replacing an HDF5 file with text.
    """
    if not output_path.parent.is_dir():
        raise VecheckError(f"The directory {output_path.parent} does not exist. Create it, or choose another output.")
    if not output_path.exists():
        return
    if not output_path.is_file():
        raise VecheckError(f"The output {output_path} is a directory or a device. Name a file.")
    _require_distinct_from_inputs(output_path, input_paths)
    if kind not in _HDF5_KINDS and is_hdf5_file(output_path):
        raise VecheckError(
            f"The output {output_path} is an HDF5 file, which text never replaces. Give another name to `output`."
        )
    if not force:
        _require_replaceable(output_path, kind)


def _require_distinct_from_inputs(output_path: Path, input_paths: Iterable[str | os.PathLike[str] | None]) -> None:
    """Compare by file identity, which also detects links and other spellings of a path."""
    for input_path in input_paths:
        if input_path and Path(input_path).exists() and output_path.samefile(input_path):
            raise VecheckError(
                f"The output {output_path} is the input {input_path}. Choose another name: inputs are never changed."
            )


def _require_replaceable(output_path: Path, kind: OutputKind) -> None:
    remedy = "Choose another name, or add `force=True` to replace it."
    if not output_path.stat().st_mode & stat.S_IWUSR:
        raise VecheckError(f"The output {output_path} is read-only. {remedy}")
    if not is_replaceable_output(output_path, kind):
        raise VecheckError(f"{output_path} exists, and is not an unchanged earlier output of this command. {remedy}")


@contextmanager
def create_temp_file(directory: Path, mode: int = 0o600) -> Iterator[Path]:
    """Yield the path of a new empty file in `directory`, and delete the file on exit.

    The name is chosen before the file is created, so that an interrupt cannot leak it.
    """
    temp_path = directory / f".vecheck-{os.urandom(12).hex()}.tmp"
    try:
        temp_path.touch(0o600 | mode)
        yield temp_path
    finally:
        temp_path.unlink(missing_ok=True)


@contextmanager
def replace_file_atomically(
    output_path: Path, temp_directory: Path | None = None, *, mode: int = 0o666
) -> Iterator[Path]:
    """Yield a temporary path that replaces `output_path` if the block succeeds.

    An existing file keeps its permissions; `mode` applies to a new one. Unless `temp_directory` is set, a symbolic
    link is preserved and its target is replaced.
    """
    destination = output_path.resolve() if temp_directory is None else output_path
    try:
        existing_mode = stat.S_IMODE(destination.stat().st_mode) if destination.exists() else None
        temp_mode = mode if existing_mode is None else existing_mode
        with create_temp_file(temp_directory or destination.parent, temp_mode) as temp_path:
            yield temp_path
            with temp_path.open("r+b") as file:
                os.fsync(file.fileno())
            if existing_mode is not None:
                temp_path.chmod(existing_mode)
            temp_path.replace(destination)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise VecheckError(f"Cannot write {output_path}: {cause}. Check the directory and its free space.") from None


def write_text_atomically(output_path: Path, text: str, temp_directory: Path | None = None) -> None:
    """Write `text` as UTF-8 without newline translation, through `replace_file_atomically`."""
    with replace_file_atomically(output_path, temp_directory) as temp_path:
        temp_path.write_text(text, encoding="utf-8", newline="")


def make_directory(directory: Path) -> None:
    """Create `directory` and its parents if they are missing, raising `VecheckError` on failure."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise VecheckError(f"Cannot create the directory {directory}: {error.strerror}. Choose another.") from None
