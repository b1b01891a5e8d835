"""Load contracts from TOML, resolve `extends`, and report validation errors."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from vecheck.schemas.arguments import validate_arguments
from vecheck.schemas.contract import LOADER_RESERVED_KEYS, Contract, Genes
from vecheck.schemas.entry_points import pin_plugin_versions
from vecheck.schemas.errors import ContractError
from vecheck.schemas.files import iter_candidate_lists, read_panel_list, read_toml, read_value_list
from vecheck.schemas.panel import find_matching_panel
from vecheck.schemas.scoring import Anchors
from vecheck.schemas.text import escape_unprintable, quote_value

DEFAULT_CONTRACT = "T1"
_BUILT_IN_DIRECTORY = Path(__file__).parent / "contracts"
# A template has no gene panel, so it can only be extended. The value is the TOML that a contract must add.
_TEMPLATE_REQUIREMENTS = {"arc:2026": 'genes.file = "gene_names.csv"\nobs.target_gene.file = "pert_counts.csv"'}
_NON_INHERITED_KEYS = {"name", "description", "version", "source", "as_of", "phase", "genes"}
_MAX_INHERITANCE_DEPTH = 20
_MAX_REPORTED_ERRORS = 10
_TOML_TYPE_NAMES = {"tuple_type": "a list in square brackets", "dict_type": "a table", "model_type": "a table"}

type _Table = dict[str, Any]


def built_in_contracts() -> list[Contract]:
    """List the contracts that come with vecheck.

    Returns:
        An independent copy of each `Contract`.

    Example:
        >>> "T1:val" in [contract.name for contract in vecheck.schemas.built_in_contracts()]
        True
    """
    return [_load_built_in_contract(path).model_copy(deep=True) for path in sorted(_BUILT_IN_DIRECTORY.glob("T*.toml"))]


def select_unpublished_anchors(contract: Contract) -> dict[str, Anchors]:
    """Return the anchors of `contract`, by metric, that no built-in board publishes."""
    published_anchors = [item for board in built_in_contracts() for item in board.scoring.anchors.items()]
    return dict(item for item in contract.scoring.anchors.items() if item not in published_anchors)


@validate_arguments
def read_contract(name_or_path: str | Path, base: Path = Path(), *, depth: int = 0) -> Contract:
    """Read one contract. Unlike `vecheck.load_contract`, this uses neither project settings nor stored gene lists.

    Args:
        name_or_path: A built-in contract's name, in any letter case, or the path of a TOML file.
        base: The directory against which a relative path is resolved.
        depth: How many contracts extend this one. Leave it at 0.

    Returns:
        The `Contract`.

    Raises:
        ContractError: There is no such contract, or its file is invalid.

    Example:
        >>> vecheck.schemas.read_contract("t1:VAL").name
        'T1:val'
    """
    if isinstance(name_or_path, str):
        if template_name := _find_template_name(name_or_path):
            raise ContractError(
                f"{template_name} needs the organiser's lists. Save these lines in a .toml file, and name that file:\n"
                f'extends = "{template_name}"\nname = "my contract"\n{_TEMPLATE_REQUIREMENTS[template_name]}'
            )
        stem = _to_built_in_stem(name_or_path)
        for path in _BUILT_IN_DIRECTORY.iterdir():
            if path.stem.casefold() == stem:
                return _load_built_in_contract(path).model_copy(deep=True)  # its dicts are mutable
    path = base / name_or_path
    if not path.exists():
        names = ", ".join(contract.name for contract in built_in_contracts())
        raise ContractError(f"{str(path)!r} is neither a contract file nor a built-in contract. Choose from: {names}.")
    contract = _read_contract_file(path, depth)
    contract = contract.model_copy(update={"load_specifier": str(path), "file": escape_unprintable(str(path))})
    return contract if depth else pin_plugin_versions(contract)  # a contract can drop the plug-ins of its parent


def _to_built_in_stem(name: str) -> str:
    return name.strip().casefold().replace(":", "_")


def _find_template_name(name: str) -> str | None:
    return next((key for key in _TEMPLATE_REQUIREMENTS if _to_built_in_stem(key) == _to_built_in_stem(name)), None)


@cache
def _load_built_in_contract(path: Path) -> Contract:
    contract = _read_contract_file(path, 0)
    return contract.model_copy(update={"load_specifier": contract.name})


def _read_contract_file(path: Path, depth: int) -> Contract:
    overrides = read_toml(path)
    _reject_reserved_keys(overrides, path)
    inherited = _read_inherited_tables(overrides.pop("extends"), path, depth) if "extends" in overrides else {}
    overrides["files_read"] = [*inherited.get("files_read", ()), path]
    _expand_gene_file(overrides, path)
    if isinstance(overrides.get("labels"), dict):
        overrides["labels"] = _resolve_labels(overrides["labels"], inherited.get("labels", {}), path)
    _expand_value_files(overrides, path)
    merged = _merge_tables(inherited, overrides)
    if "scoring" in inherited and isinstance(overrides.get("scoring"), dict):
        _drop_unranked_metrics(merged["scoring"], overrides["scoring"])
    if "genes" in inherited and "genes" in overrides:
        _drop_anchors_if_panel_changed(merged, overrides, inherited)
    contract = validate_model(Contract, merged, path)
    if unlisted_names := [name for name in overrides.get("plugin_versions", ()) if name not in contract.plugins]:
        raise ContractError(f"{path}: plugin_versions: {unlisted_names[0]!r} is not listed under plugins. Add it.")
    return contract


def _reject_reserved_keys(table: _Table, path: Path) -> None:
    if reserved_keys := set(LOADER_RESERVED_KEYS) & set(table):
        raise ContractError(f"{path}: unknown key {reserved_keys.pop()!r}. Remove it.")
    if isinstance(table.get("genes"), dict) and "names" in table["genes"]:
        raise ContractError(f"{path}: unknown key 'names'. Remove it; gene names go in a `file`.")


def _read_inherited_tables(parent_name: object, path: Path, depth: int) -> _Table:
    if not isinstance(parent_name, str):
        raise ContractError(f'{path}: extends must be one name or path in quotes, such as extends = "T1".')
    if depth >= _MAX_INHERITANCE_DEPTH:
        raise ContractError(f"{path}: extends forms a cycle. End the chain at a built-in contract.")
    if _find_template_name(parent_name):
        return read_toml(_BUILT_IN_DIRECTORY / f"{_to_built_in_stem(parent_name)}.toml")
    try:
        parent = read_contract(parent_name, path.parent, depth=depth + 1)
    except ContractError as error:
        raise error if depth else ContractError(f"{path}: extends: {error}") from None
    # `genes` stays a model, so that a [genes] table replaces it instead of being merged with it.
    return parent.model_dump(exclude=_NON_INHERITED_KEYS) | {
        key: getattr(parent, key) for key in ("genes", "files_read", "dropped_anchors")
    }


def _merge_tables(inherited: _Table, overrides: _Table) -> _Table:
    """Merge recursively, except under `scoring`: weights and anchors are valid only as complete sets."""
    merged = inherited | overrides
    for key, table in inherited.items():
        if isinstance(table, dict) and isinstance(overrides.get(key), dict):
            merged[key] = table | overrides[key] if key == "scoring" else _merge_tables(table, overrides[key])
    return merged


def _drop_unranked_metrics(scoring: _Table, overrides: _Table) -> None:
    """Remove metrics without a weight from the inherited anchors and penalty, because TOML cannot unset a key."""
    ranked_metrics = overrides.get("metrics")
    if not isinstance(ranked_metrics, dict):
        return
    if "anchors" not in overrides:
        scoring["anchors"] = {name: anchors for name, anchors in scoring["anchors"].items() if name in ranked_metrics}
    if "gate" not in overrides and (penalty := scoring["gate"]):
        penalized_metrics = [name for name in penalty["metrics"] if name in ranked_metrics]
        is_applicable = penalized_metrics and penalty["by"] in ranked_metrics
        scoring["gate"] = penalty | {"metrics": penalized_metrics} if is_applicable else None


def _drop_anchors_if_panel_changed(merged: _Table, overrides: _Table, inherited: _Table) -> None:
    """Remove the inherited anchors if the panel differs, as they were measured on one target's genes."""
    genes = overrides["genes"]
    scoring = overrides.get("scoring", {})
    sha256 = genes.get("sha256") if isinstance(genes, dict) else getattr(genes, "sha256", None)
    if sha256 != inherited["genes"].sha256 and isinstance(scoring, dict) and "anchors" not in scoring:
        merged["dropped_anchors"] = merged["scoring"]["anchors"] or inherited["dropped_anchors"]
        merged["scoring"] = merged["scoring"] | {"anchors": {}}


def _expand_gene_file(overrides: _Table, path: Path) -> None:
    """Replace a [genes] table that has the key `file` with the panel that the file lists."""
    genes = overrides.get("genes")
    if isinstance(genes, dict) and "file" in genes:
        overrides["files_read"].append(path.parent / str(genes["file"]))
        overrides["genes"] = _read_gene_file(genes, path)


def _read_gene_file(table: _Table, path: Path) -> Genes:
    filename = table.pop("file")
    if not isinstance(filename, str):
        raise ContractError(f'{path}: genes.file must be a path in quotes, such as file = "genes.txt".')
    try:
        if "sha256" in table and "count" in table:
            expected = validate_model(Genes, table, path, key_prefix="genes")
            names = find_matching_panel(iter_candidate_lists(path.parent / filename), expected.count, expected.sha256)
        else:
            names = read_panel_list(path.parent / filename)
    except ContractError as error:
        raise ContractError(f"{path}: genes.file: {error}") from None
    genes = Genes.from_names(names) if names else None
    if genes is None or validate_model(Genes, dict(genes) | table, path, key_prefix="genes") != genes:
        raise ContractError(
            f"{path}: genes.file: the names in {filename} do not have the stated count and sha256. "
            "Use the list unedited. If you meant to change the panel, remove those two keys."
        )
    return genes


def _expand_value_files(overrides: _Table, path: Path) -> None:
    """Replace the key `file` of every [obs.NAME] table with the `values` that the file lists."""
    if not isinstance(overrides.get("obs"), dict):
        return
    for column_name, table in overrides["obs"].items():
        if isinstance(table, dict) and "file" in table:
            overrides["files_read"].append(path.parent / str(table["file"]))
            table["values"] = _read_value_file(column_name, table, path)


def _read_value_file(column_name: str, table: _Table, path: Path) -> list[str]:
    filename = table.pop("file")
    if not isinstance(filename, str) or "values" in table:
        raise ContractError(
            f'{path}: obs.{column_name}: give either values, or a path in quotes such as file = "list.txt".'
        )
    try:
        return read_value_list(path.parent / filename, column_name)
    except ContractError as error:
        raise ContractError(f"{path}: obs.{column_name}.file: {error}") from None


def _resolve_labels(overrides: _Table, inherited: _Table, path: Path) -> _Table:
    """Apply the defaults that an explicit `vocabulary` implies, and append the entries of `add`."""
    if "vocabulary" in overrides:
        overrides = {"closed": True, "required": True} | overrides
    if "add" in overrides:
        added_labels = overrides.pop("add")
        vocabulary = overrides.get("vocabulary", list(inherited.get("vocabulary", ())))
        if not (isinstance(added_labels, list) and isinstance(vocabulary, list) and vocabulary):
            raise ContractError(f'{path}: labels.add takes a list, such as add = ["Somite"], and needs a vocabulary.')
        overrides["vocabulary"] = vocabulary + added_labels
    return overrides


def validate_model[M: BaseModel](model_class: type[M], data: object, path: Path, key_prefix: str = "") -> M:
    """Build a model from the `data` read from `path`.

    Raises:
        ContractError: `data` is invalid. The message has one line per error, with the file, the key and the remedy.
    """
    try:
        return model_class.model_validate(data)
    except ValidationError as error:
        lines = []
        for details in error.errors()[:_MAX_REPORTED_ERRORS]:
            key = ".".join(str(part) for part in (key_prefix, *details["loc"]) if part != "")
            lines.append(f"{path}: {key + ': ' if key else ''}{_describe_error(model_class, details)}.")
        raise ContractError("\n".join(lines)) from None


def _describe_error(model_class: type[BaseModel], details: Mapping[str, Any]) -> str:
    match details["type"]:
        case "extra_forbidden":
            return _describe_unknown_key(model_class, details["loc"])
        case "missing":
            return "this key is required; add it"
        case "value_error":
            return str(details["ctx"]["error"])
        case error_type if error_type in _TOML_TYPE_NAMES:
            return f"the value should be {_TOML_TYPE_NAMES[error_type]}, not {quote_value(details['input'])}"
        case _:
            return f"{details['msg'].replace('Input', 'the value')}, not {quote_value(details['input'])}"


def _describe_unknown_key(model_class: type[BaseModel], location: tuple[int | str, ...]) -> str:
    from difflib import get_close_matches

    if len(location) > 1 and location[-1] == "plugins":
        return "unknown key; move it above the first table of the file"
    allowed_keys = _list_allowed_keys(model_class, location[:-1])
    if suggestions := get_close_matches(str(location[-1]).casefold(), allowed_keys, n=1):
        return f"unknown key; you may mean {suggestions[0]!r}"
    return f"unknown key; use one of {', '.join(allowed_keys)}"


def _list_allowed_keys(model_class: type[BaseModel], table_location: tuple[int | str, ...]) -> list[str]:
    root_schema = schema = model_class.model_json_schema()
    for part in table_location:
        schema = schema.get("properties", {}).get(part) or schema.get("items") or _get_value_schema(schema)
        schema = schema.get("anyOf", [schema])[0]
        if "$ref" in schema:
            schema = root_schema["$defs"][schema["$ref"].rpartition("/")[2]]
    return list(schema["properties"])


def _get_value_schema(schema: dict[str, Any]) -> Any:
    """Return the JSON Schema of the values of a table with user-defined keys."""
    return next(iter(schema.get("patternProperties", {}).values()), None) or schema["additionalProperties"]
