"""Find installed plug-ins by their entry points. No plug-in code is imported here."""

from typing import TYPE_CHECKING

from vecheck.schemas.contract import Contract
from vecheck.schemas.errors import ContractError

if TYPE_CHECKING:
    from importlib.metadata import Distribution, EntryPoint, EntryPoints

ENTRY_POINT_GROUP = "vecheck.plugins"


def list_entry_points() -> EntryPoints:
    """List the entry points of all installed plug-ins."""
    from importlib.metadata import entry_points  # deferred: a contract without plug-ins must not pay for the import

    return entry_points(group=ENTRY_POINT_GROUP)


def find_entry_point(name: str) -> tuple[EntryPoint, Distribution]:
    """Return the entry point `name` and its distribution, or raise `ContractError` unless exactly one exists."""
    entry_points = list_entry_points()
    matches = [(entry, entry.dist) for entry in entry_points.select(name=name) if entry.dist]
    if not matches:
        raise ContractError(
            f"The plug-in {name!r} is not installed. Install the package that has this entry point in the group "
            f"{ENTRY_POINT_GROUP}, in the same environment as vecheck. "
            f"Installed plug-ins: {', '.join(sorted(entry_points.names)) or 'none'}."
        )
    if len(matches) > 1:
        packages = ", ".join(sorted(distribution.name for _, distribution in matches))
        raise ContractError(f"Several packages provide the plug-in {name!r}: {packages}. Uninstall all but one.")
    return matches[0]


def pin_plugin_versions(contract: Contract) -> Contract:
    """Return `contract` with one version per listed plug-in: the one that it states, or else the installed one."""
    if contract.plugin_versions.keys() == set(contract.plugins):
        return contract
    try:
        versions = {
            name: contract.plugin_versions.get(name) or find_entry_point(name)[1].version for name in contract.plugins
        }
    except ContractError as error:
        raise ContractError(f"{contract.load_specifier or contract.name}: plugins: {error}") from None
    return contract.model_copy(update={"plugin_versions": versions})
