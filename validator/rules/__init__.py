"""Validation rules, which map a file profile and a contract to findings. They do no I/O."""

from vecheck.rules import (  # noqa: F401 - importing a module registers its rules
    cells,
    coords,
    file,
    genes,
    labels,
    obs,
    population,
    raw,
    released,
    released_measurement,
    released_spatial,
    scale,
    scale_total,
    values,
)
from vecheck.rules.registry import RULE_REGISTRY as RULE_REGISTRY
from vecheck.rules.registry import RULE_TOPICS
from vecheck.rules.registry import Rule as Rule
from vecheck.schemas import Contract


def list_rules(contract: Contract | None = None) -> list[Rule]:
    """List the built-in rules, then those of the plug-ins of `contract`: by topic, then in order of registration."""
    rules = sorted(RULE_REGISTRY.values(), key=lambda rule: RULE_TOPICS.index(rule.topic))
    if contract and contract.plugins:
        from vecheck.plugin_loader import load_plugin_definitions  # deferred: most contracts have no plug-ins

        rules += sorted(load_plugin_definitions(contract, Rule).values(), key=lambda rule: rule.topic)
    return rules


def get_rules_by_code(contract: Contract) -> dict[str, Rule]:
    """Return the rules that exist under `contract`, in report order."""
    return {rule.code: rule for rule in list_rules(contract)}
