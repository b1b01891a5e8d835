"""The built-in metrics, one module per family. Importing a module registers its metrics."""

from vecheck.schemas import Contract
from vecheck.scoring.metrics import bootstrap, change, distribution, neighbourhoods, shape, summaries
from vecheck.scoring.registry import METRIC_REGISTRY, load_challenge_metrics, load_plugin_metrics

METRIC_MODULES = (bootstrap, change, distribution, neighbourhoods, shape, summaries)


def get_metric_descriptions(contract: Contract) -> dict[str, str]:
    """Return the description of each metric of the challenge of `contract`, or else of each built-in or plug-in one."""
    definitions = load_challenge_metrics(contract) or METRIC_REGISTRY | load_plugin_metrics(contract)
    return {name: metric.description for name, metric in definitions.items()}
