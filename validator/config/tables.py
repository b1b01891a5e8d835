"""Convert contracts to TOML tables, and merge, write and compare them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from vecheck.fileio.outputs import require_safe_output_path, write_text_atomically
from vecheck.fileio.recognition import add_checksum_header
from vecheck.schemas import Contract, ContractError, built_in_contracts
from vecheck.schemas.files import can_serialize_as_list
from vecheck.schemas.loader import select_unpublished_anchors, validate_model
from vecheck.schemas.panel import compute_panel_fingerprint

type TomlTable = dict[str, Any]

_MAX_GENE_LIST_BYTES = 1 << 25
_PROVENANCE_KEYS = {"version", "source", "as_of", "phase"}
_DESCRIPTIVE_KEYS = {"name", "description", *_PROVENANCE_KEYS}


def to_toml_table(contract: Contract) -> TomlTable:
    """Convert `contract` to a table for a custom contract, without the provenance keys and plug-in versions."""
    return contract.model_dump(mode="json", exclude_none=True, exclude={*_PROVENANCE_KEYS, "plugin_versions"})


def render_contract_template(contract: Contract) -> str:
    """Render `contract` as TOML that a user can edit into a custom contract."""
    return tomli_w.dumps(to_toml_table(contract) | {"name": f"my {contract.name}"})


def merge_contract_tables(base_contract: Contract, overrides: TomlTable, path: Path) -> TomlTable:
    """Apply `overrides` to `base_contract` and validate the result; errors name `path`. None unsets a key.

    The result has every key instead of `extends`, so a stored contract does not change with the built-in one.
    """
    merged: TomlTable = to_toml_table(base_contract) | {"description": ""}
    for key, value in overrides.items():
        if isinstance(value, dict) and key != "genes":
            value = _drop_unset_keys(merged[key] | value)
        merged[key] = value
    merged = _drop_unset_keys(merged)
    validate_model(Contract, merged, path)
    return merged


def _drop_unset_keys(table: TomlTable) -> TomlTable:
    return {key: value for key, value in table.items() if value is not None}


def has_challenge_panel(contract: Contract) -> bool:
    """Return whether `contract` has the panel of a built-in Virtual Embryo board, whose rules then concern its data."""
    return any(board.phase and board.genes.sha256 == contract.genes.sha256 for board in built_in_contracts())


def remove_private_anchors(contract: Contract) -> Contract:
    """Copy `contract` without the anchors that describe a hidden target: those that no built-in board publishes."""
    private_anchors = select_unpublished_anchors(contract)
    anchors = {name: pair for name, pair in contract.scoring.anchors.items() if name not in private_anchors}
    return contract.model_copy(update={"scoring": contract.scoring.model_copy(update={"anchors": anchors})})


def to_file_stem(name: str) -> str:
    """Convert a contract's name to a portable file stem of at most 100 characters."""
    return re.sub(r"[^A-Za-z0-9]+", "_", name)[:100]


def to_published_file_name(contract_name: str) -> str:
    """Return the file name under which participants get a contract, from `contract export` or a starting kit."""
    return f"{to_file_stem(contract_name)}.toml"


def get_gene_list_path(contract_path: Path) -> Path:
    """Return the path of the gene list that accompanies the contract file `contract_path`."""
    return contract_path.with_name(f"{contract_path.stem}.genes.txt")


def require_replaceable_contract_files(output_path: Path, input_paths: list[Path], *, force: bool) -> None:
    """Raise `VecheckError` unless both the contract file and its gene list may be written.

    An existing gene list is replaceable if the contract file is replaceable and contains the list's fingerprint.
    """
    require_safe_output_path(output_path, "editable", input_paths, force=force)
    is_generated = _has_matching_gene_list(output_path)
    require_safe_output_path(get_gene_list_path(output_path), "editable", input_paths, force=force or is_generated)


def _has_matching_gene_list(contract_path: Path) -> bool:
    list_path = get_gene_list_path(contract_path)
    if not (contract_path.is_file() and list_path.is_file() and list_path.stat().st_size < _MAX_GENE_LIST_BYTES):
        return False
    names = list_path.read_text(encoding="utf-8", errors="replace").splitlines()
    contract_text = contract_path.read_text(encoding="utf-8", errors="replace")
    return f'sha256 = "{compute_panel_fingerprint(names)}"' in contract_text


def write_contract_files(table: TomlTable, gene_names: list[str], output_path: Path) -> list[Path]:
    """Write a contract file and its gene list, and return both paths."""
    if not can_serialize_as_list(gene_names):
        raise ContractError(
            "The genes cannot be listed: there are none, or a name is blank, padded, quoted or repeated."
        )
    list_path = get_gene_list_path(output_path)
    write_text_atomically(list_path, "\n".join(gene_names) + "\n")
    text = tomli_w.dumps(table | {"genes": table["genes"] | {"file": list_path.name}})
    write_text_atomically(output_path, add_checksum_header(text))
    return [output_path, list_path]


class ContractDifference(NamedTuple):
    """A dotted key whose value differs. For a list, `old` has the removed entries and `new` the added ones."""

    key: str
    old: object
    new: object

    @property
    def is_functional(self) -> bool:
        """Whether the key is more than a name, a description or provenance."""
        return self.key not in _DESCRIPTIVE_KEYS


def diff_contracts(old: Contract, new: Contract) -> list[ContractDifference]:
    """List the differences between two contracts, including gene names if both have them."""
    derived_fields = {"genes": {"order_free_sha256", "spelling_free_sha256"}}
    old_table = old.model_dump(mode="json", exclude=derived_fields)
    new_table = new.model_dump(mode="json", exclude=derived_fields)
    differences = list(_diff_values("", old_table, new_table))
    if old.genes.names and new.genes.names:
        differences += _diff_values("genes.names", list(old.genes.names), list(new.genes.names))
    return differences


def _diff_values(key: str, old: Any, new: Any) -> Iterator[ContractDifference]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in dict.fromkeys([*old, *new]):
            yield from _diff_values(f"{key}.{name}".lstrip("."), old.get(name), new.get(name))
    elif isinstance(old, list) and isinstance(new, list):
        removed = _subtract_list(old, new)
        added = _subtract_list(new, old)
        if removed or added:
            yield ContractDifference(key, removed, added)
    elif old != new:
        yield ContractDifference(key, old, new)


def _subtract_list(entries: list[Any], excluded_entries: list[Any]) -> list[Any]:
    excluded_reprs = set(map(repr, excluded_entries))  # an entry may be an unhashable table
    return [entry for entry in entries if repr(entry) not in excluded_reprs]
