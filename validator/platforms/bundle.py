"""Generation of a bundle: the files that a platform needs to host one board.

A checksum manifest in the bundle distinguishes generated files from those that the organiser edited.
"""

import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

from vecheck.api.contracts import export_contract
from vecheck.config.tables import to_published_file_name
from vecheck.defaults import __version__
from vecheck.fileio.outputs import make_directory, replace_file_atomically, require_safe_output_path
from vecheck.fileio.recognition import OutputKind, compute_file_sha256
from vecheck.pipeline.arguments import validate_sampling_options
from vecheck.pipeline.hosting import prepare_hosted_ground_truth
from vecheck.platforms.archive import MAX_UPLOAD_ENTRIES
from vecheck.platforms.board import GROUND_TRUTH_FILENAME, BoardConfig, write_ground_truth_archive
from vecheck.platforms.evaluate import TOTAL_SCORE_KEY
from vecheck.platforms.plugin_wheels import build_plugin_wheels
from vecheck.platforms.registry import Platform, load_platform
from vecheck.platforms.render import render_template_directory
from vecheck.platforms.sample import SAMPLE_FILENAME, build_sample_submission
from vecheck.platforms.wheel import WHEEL_FILENAME, build_pip_constraints, build_wheel
from vecheck.schemas import Contract, VecheckError
from vecheck.schemas.scoring import Subsample
from vecheck.scoring.metrics import get_metric_descriptions
from vecheck.scoring.registry import list_scored_metric_names
from vecheck.submissions.settings import build_anchor_notes, get_custom_anchors

# Bytes are public. A callable writes a secret file, which is readable only by its owner.
type _FileContent = bytes | Callable[[Path], None]

_STARTING_KIT_DIRECTORY = "starting_kit"
_MANIFEST_FILENAME = "vecheck.sha256"  # in the format of sha256sum


class BundleResult(NamedTuple):
    """A summary of a written bundle, for the organiser only: `unchanged_total` and `notes` describe the target."""

    files: list[Path]
    ground_truth_path: Path
    unchanged_total: float | None
    notes: list[str]


def write_bundle(
    platform_name: str,
    target_path: Path,
    reference_path: Path | None,
    contract: Contract,
    output_directory: Path,
    *,
    seeds: int,
    subsample: Subsample,
    docker_image: str | None = None,
    force: bool = False,
) -> BundleResult:
    """Write the bundle for a platform. Nothing is written unless the ground truth and the anchors are usable."""
    platform = load_platform(platform_name)
    validate_sampling_options(seeds, subsample)
    _validate_output_directory(output_directory, force=force)
    ground_truth, gene_names, _ = prepare_hosted_ground_truth(
        target_path, reference_path, contract, seeds, subsample, anchors=get_custom_anchors(contract)
    )

    board_config = _build_board_config(contract, gene_names, seeds, subsample)
    sample = build_sample_submission(_remove_custom_anchors(board_config).restore_contract())
    docker_image = docker_image or f"vecheck-{platform.name}:{__version__}"
    public_files = _build_public_files(platform, board_config, docker_image, sample.content)
    ground_truth_path = output_directory / platform.ground_truth_directory / GROUND_TRUTH_FILENAME
    files: dict[Path, _FileContent] = {output_directory / name: content for name, content in public_files.items()}
    files[ground_truth_path] = partial(write_ground_truth_archive, board_config, target_path, reference_path)
    stage_paths = filter(None, (target_path, reference_path))
    _update_bundle_directory(output_directory, files, [*stage_paths, *contract.files_read], force=force)

    notes = [*ground_truth.notes, *build_anchor_notes(board_config.contract), *sample.notes]
    return BundleResult(list(files), ground_truth_path, ground_truth.unchanged_total, notes)


def _build_board_config(contract: Contract, gene_names: Sequence[str], seeds: int, subsample: Subsample) -> BoardConfig:
    contract = contract.attach_gene_names(gene_names)
    return BoardConfig(
        contract=contract,
        contract_file=contract.file and to_published_file_name(contract.name),
        genes=tuple(gene_names),
        seeds=seeds,
        subsample=subsample,
    )


def _remove_custom_anchors(board_config: BoardConfig) -> BoardConfig:
    contract = board_config.contract
    if not get_custom_anchors(contract):
        return board_config
    scoring = contract.scoring.model_copy(update={"anchors": {}})
    return board_config.model_copy(update={"contract": contract.model_copy(update={"scoring": scoring})})


def _build_template_context(board_config: BoardConfig, docker_image: str) -> dict[str, object]:
    descriptions = get_metric_descriptions(board_config.contract)
    metric_names = list_scored_metric_names(board_config.contract)
    metric_descriptions = {name: descriptions[name] for name in metric_names}
    return {
        "board_config": board_config,
        "contract": board_config.restore_contract(),
        "contract_filename": to_published_file_name(board_config.contract.name),
        "columns": {TOTAL_SCORE_KEY: "The sum of the points, of 100."} | metric_descriptions,
        "docker_image": docker_image,
        "max_upload_entries": MAX_UPLOAD_ENTRIES,
        "python_version": f"{sys.version_info.major}.{sys.version_info.minor}",
        "today": datetime.now(UTC).date(),
        "wheel_filename": WHEEL_FILENAME,
    }


def _build_starting_kit_files(board_config: BoardConfig, plugin_wheels: dict[str, bytes]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="vecheck-") as temp_directory:
        paths = export_contract(board_config.restore_contract(), Path(temp_directory))
        files = {path.name: path.read_bytes() for path in paths}
    files |= {WHEEL_FILENAME: build_wheel()} | plugin_wheels
    return {f"{_STARTING_KIT_DIRECTORY}/{name}": content for name, content in files.items()}


def _build_public_files(
    platform: Platform, board_config: BoardConfig, docker_image: str, sample_content: bytes | None
) -> dict[str, bytes]:
    """Build the files from the configuration alone, without custom anchors, so that none can describe the target."""
    public_config = _remove_custom_anchors(board_config)
    plugin_wheels = build_plugin_wheels(board_config.contract)
    context = _build_template_context(public_config, docker_image) | {
        "plugin_wheels": list(plugin_wheels),
        "sample_filename": sample_content and SAMPLE_FILENAME,
        "upload_instructions": platform.upload_instructions,
    }
    return {
        **({f"{_STARTING_KIT_DIRECTORY}/{SAMPLE_FILENAME}": sample_content} if sample_content else {}),
        **render_template_directory("common", context),
        **render_template_directory(platform.name, context),
        **_build_starting_kit_files(public_config, plugin_wheels),
        "constraints.txt": build_pip_constraints(board_config.contract.plugins).encode(),
        ".gitignore": f"{GROUND_TRUTH_FILENAME}\n".encode(),  # the other files often go to a public repository
        **platform.build_extra_files(public_config),
    }


def _validate_output_directory(directory: Path, *, force: bool) -> None:
    """Reject a non-empty directory that is not a bundle, since its files could be uploaded to the platform."""
    if not directory.exists():
        return
    if not directory.is_dir():
        raise VecheckError(f"The output {directory} is a file. Specify a directory.")
    if not force and not (directory / _MANIFEST_FILENAME).is_file() and any(directory.iterdir()):
        raise VecheckError(
            f"The output directory {directory} contains other files. Specify a new directory, or pass `force=True` to "
            "write there and replace any file that has the same name as a bundle file."
        )


def _find_unmodified_files(directory: Path) -> set[Path]:
    """Return the files of a previous bundle in `directory` that still match its manifest."""
    manifest_path = directory / _MANIFEST_FILENAME
    if not manifest_path.is_file():
        return set()
    lines = manifest_path.read_text(encoding="utf-8", errors="replace").splitlines()
    checksums = {directory / name: sha256 for sha256, _, name in (line.partition("  ") for line in lines)}
    paths = [path for path in checksums if path.is_file() and path.resolve().is_relative_to(directory.resolve())]
    return {path for path in paths if compute_file_sha256(path) == checksums[path]}


def _stage_file(stack: ExitStack, path: Path, content: _FileContent) -> Path:
    """Write `content` to a temporary file that replaces `path` when `stack` exits, and return the temporary path."""
    make_directory(path.parent)
    temp_path = stack.enter_context(replace_file_atomically(path, mode=0o666 if isinstance(content, bytes) else 0o600))
    if isinstance(content, bytes):
        temp_path.write_bytes(content)
    else:
        content(temp_path)
    return temp_path


def _write_files_with_manifest(directory: Path, files: Mapping[Path, _FileContent]) -> None:
    """Write `files` and their manifest. No existing file is replaced until all new ones are written."""
    make_directory(directory)
    with ExitStack() as stack:
        manifest_path = stack.enter_context(replace_file_atomically(directory / _MANIFEST_FILENAME))
        lines = []
        for path, content in files.items():
            temp_path = _stage_file(stack, path, content)
            lines.append(f"{compute_file_sha256(temp_path)}  {path.relative_to(directory).as_posix()}\n")
        manifest_path.write_bytes("".join(lines).encode())


def _update_bundle_directory(
    directory: Path, files: Mapping[Path, _FileContent], input_paths: Sequence[Path], *, force: bool
) -> None:
    """Write `files`, then delete the obsolete files of a previous bundle, except for edited ones and inputs."""
    unmodified_paths = _find_unmodified_files(directory)
    for path in filter(Path.exists, files):
        kind: OutputKind = "demo" if path.name == SAMPLE_FILENAME else "editable"  # a text kind never replaces HDF5
        require_safe_output_path(path, kind, input_paths, force=force or path in unmodified_paths)
    _write_files_with_manifest(directory, files)
    for path in unmodified_paths - files.keys():
        if not any(map(path.samefile, input_paths)):
            path.unlink()
