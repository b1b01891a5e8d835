"""Resolve the contract of a file: the explicit one, else the project setting, else `T1`."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vecheck.config.panels import read_verified_gene_names, resolve_gene_names
from vecheck.config.settings import ProjectSettings, find_project_settings
from vecheck.rules import get_rules_by_code
from vecheck.schemas import Contract, ContractError, read_contract
from vecheck.schemas.arguments import validate_arguments
from vecheck.schemas.contract import require_known_metrics
from vecheck.schemas.entry_points import pin_plugin_versions
from vecheck.schemas.loader import DEFAULT_CONTRACT
from vecheck.schemas.scoring import BUILT_IN_METRIC_NAMES

type StrPath = str | os.PathLike[str]
type ContractLike = Contract | StrPath | None


@dataclass(eq=False, repr=False)
class ContractResolver:
    """Resolves the contract of each input file, and caches contracts, gene lists and project settings."""

    explicit_contract: ContractLike = None
    gene_source: Any = None  # a path or an AnnData
    dependency_paths: list[Path] = field(default_factory=list)
    _settings_cache: dict[Path | None, ProjectSettings] = field(default_factory=dict)
    _contract_cache: dict[tuple[Path | None, str | None], Contract] = field(default_factory=dict)

    def resolve_stage_paths(self, path: Path | None = None) -> list[Path]:
        """Return the released stages that the project settings list for the board of the file `path`."""
        return self._find_settings(path).get_stage_paths(self.resolve_contract(path))

    def resolve_contract(self, path: Path | None = None) -> Contract:
        """Return the contract for the file `path`, or for the working directory if `path` is None."""
        settings = self._find_settings(path)
        configured_name = settings.get_contract_name(path) if self.explicit_contract is None else None
        key = (settings.pyproject_path, configured_name)
        if key not in self._contract_cache:
            contract = self._load_contract(configured_name, settings)
            self._contract_cache[key] = self._attach_gene_names(contract, settings)
        return self._contract_cache[key]

    def _find_settings(self, path: Path | None) -> ProjectSettings:
        directory = path.parent if path else Path()
        if directory not in self._settings_cache:
            settings = find_project_settings(directory)
            self._settings_cache[directory] = self._settings_cache.setdefault(settings.pyproject_path, settings)
        return self._settings_cache[directory]

    def _load_contract(self, configured_name: str | None, settings: ProjectSettings) -> Contract:
        if self.explicit_contract is None:
            contract = _read_configured_contract(configured_name, settings)
        else:
            contract = _read_explicit_contract(self.explicit_contract)
        _validate_severity_overrides(contract)
        if contract.plugins:
            _validate_plugin_metrics(contract)
        self.dependency_paths += [*contract.files_read, *([settings.pyproject_path] if settings.pyproject_path else [])]
        return contract

    def _attach_gene_names(self, contract: Contract, settings: ProjectSettings) -> Contract:
        # The project's gene list applies only to boards that ship without names; the others may have other panels.
        configured_path = settings.directory / settings.genes if settings.genes and not contract.genes.names else None
        source = configured_path if self.gene_source is None else self.gene_source
        if source is None:
            return contract
        if isinstance(source, str | os.PathLike):
            source = Path(source)
            self.dependency_paths.append(source)
        elif not hasattr(source, "var_names"):
            raise ContractError(f"`genes` must be a path or an AnnData, got {type(source).__name__}.")
        return contract.attach_gene_names(read_verified_gene_names(source, [contract.genes]))


def _read_explicit_contract(contract: Contract | StrPath) -> Contract:
    if isinstance(contract, Contract):
        return pin_plugin_versions(contract)
    if Path(contract).suffix.lower() == ".h5ad":
        raise ContractError(
            f"{contract} is an .h5ad file, not a contract. Name a board, such as T1:val, or a TOML file. "
            "To compare with a released stage, use `against`."
        )
    return read_contract(contract if isinstance(contract, str) else Path(contract))


def _read_configured_contract(name: str | None, settings: ProjectSettings) -> Contract:
    try:
        return read_contract(name or DEFAULT_CONTRACT, settings.directory)
    except ContractError as error:
        raise ContractError(f"{settings.pyproject_path}: tool.vecheck: {error}") from None


def _validate_severity_overrides(contract: Contract) -> None:
    origin = contract.load_specifier or contract.name
    rules = get_rules_by_code(contract)
    for code, severity in contract.severity.items():
        if code not in rules:
            raise ContractError(f"{origin}: severity.{code}: no rule has this code. `vecheck rules` lists them.")
        if rules[code].scorer_refuses and severity != "error":
            raise ContractError(f"{origin}: severity.{code}: the scorer refuses such a file, so remove this line.")


def _validate_plugin_metrics(contract: Contract) -> None:
    from vecheck.scoring.registry import load_plugin_metrics  # deferred: a check without plug-ins needs no scoring

    try:
        require_known_metrics(contract.scoring, [*load_plugin_metrics(contract), *BUILT_IN_METRIC_NAMES])
    except ValueError as error:
        raise ContractError(f"{contract.load_specifier or contract.name}: scoring: {error}.") from None


@validate_arguments
def load_contract(contract: ContractLike = None, genes: Any = None) -> Contract:
    """Load a contract, with the panel's names if they are known.

    Args:
        contract: A built-in name such as `"T3:gata4"`, the path of a TOML file, or a `Contract`. By default it is the
            one that `pyproject.toml` sets, or else `T1`.
        genes: The panel's names, as the path of a list or of a released stage, or as an AnnData. They must have the
            contract's fingerprint. By default they are those that ship with vecheck or that `vecheck genes add` stored.

    Returns:
        The `Contract`. It is an independent copy, so its tables can be edited. `genes.names` is None if only
        the panel's fingerprint is known.

    Raises:
        ContractError: There is no such contract, or its file or gene list is invalid.

    Example:
        >>> contract = vecheck.load_contract("T3:gata4")
        >>> contract.genes.count, str(contract.cells)
        (500, '1,000 to 7,449')
    """
    return resolve_gene_names(ContractResolver(contract, genes).resolve_contract())
