"""Decide which elements the repair step "strip" retains, and whether `fix` can load a file."""

import re

from vecheck.defaults import RepairStepName
from vecheck.hdf5.errors import ReadError
from vecheck.profiling.profile import FileProfile
from vecheck.schemas import Contract

_COORDINATE_KEY_PATTERN = re.compile(r"spatial|coord|xyz|position", re.IGNORECASE)
_EMBEDDING_KEY_PATTERN = re.compile(r"pca|umap|sne|diff|graph|phate|latent|scvi|harmony|emb|velocity", re.IGNORECASE)


def find_coordinate_candidates(profile: FileProfile) -> list[str]:
    """List the obsm keys whose name or column count suggests spatial coordinates, including 2-D ones."""
    return [
        key
        for key, column_count in profile.storage.obsm_column_counts.items()
        if _COORDINATE_KEY_PATTERN.search(key) or (column_count in (2, 3) and not _EMBEDDING_KEY_PATTERN.search(key))
    ]


def get_retained_keys(profile: FileProfile, contract: Contract) -> dict[str, list[str]]:
    """Return the keys of obsm and layers that "strip" retains, in addition to X, obs and var.

    If required coordinates are not under the contract's key, every candidate for them is retained.
    """
    key = contract.coordinates.key
    are_coordinates_missing = contract.coordinates.required and key not in profile.storage.obsm_column_counts
    return {
        "obsm": [key, *find_coordinate_candidates(profile)] if are_coordinates_missing else [key],
        "layers": [contract.raw.layer] if contract.raw.required else [],
    }


def is_removed_by_strip(hdf5_path: str, profile: FileProfile, contract: Contract) -> bool:
    """Return whether "strip" removes the element at `hdf5_path`."""
    group_name, member_name, *_ = [*hdf5_path.lstrip("/").split("/"), ""]
    if retained_keys := get_retained_keys(profile, contract).get(group_name):
        return bool(member_name) and member_name not in retained_keys
    return group_name not in ("", "X", "obs", "var")


def get_blocking_errors(profile: FileProfile) -> list[ReadError]:
    """Return the read errors that prevent anndata from loading the file correctly."""
    return [error for error in profile.storage.read_errors if error.kind not in ("no-coordinates", "not-coordinates")]


def get_steps_required_to_load(profile: FileProfile, contract: Contract) -> set[RepairStepName] | None:
    """Return the lossy repair steps that make the file loadable, or None if it cannot be made loadable."""
    if not profile.storage.is_opened:
        return None
    unconvertible_errors = [error for error in get_blocking_errors(profile) if not error.is_convertible]
    if not all(is_removed_by_strip(error.path, profile, contract) for error in unconvertible_errors):
        return None
    return {"strip"} if unconvertible_errors else set()
