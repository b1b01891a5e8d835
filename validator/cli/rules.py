"""`vecheck rules`: list the rules, or explain a rule or a metric."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from vecheck.cli.options import add_contract_options, add_format_options

if TYPE_CHECKING:
    from vecheck.render.terminal import TerminalConsole
    from vecheck.rules import Rule
    from vecheck.schemas import Contract

_RULE_JSON_KEYS = ("code", "severity", "explanation", "reason", "remedy", "script", "fix", "scorer_refuses")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `vecheck rules` to `parser`."""
    parser.add_argument(
        "code",
        nargs="?",
        type=str.lower,
        default="",
        metavar="CODE",
        help="a rule's code, a topic such as scale, or a metric",
    )
    add_contract_options(parser, include_genes=False)
    add_format_options(parser, "markdown")


def _select_rules(code: str, contract: Contract) -> list[Rule]:
    """Return the rule with exactly this `code`, or else all rules whose code starts with it."""
    from vecheck.rules import get_rules_by_code
    from vecheck.schemas import VecheckError
    from vecheck.schemas.text import quote_value

    rules_by_code = get_rules_by_code(contract)
    if code in rules_by_code:
        return [rules_by_code[code]]
    rules = [rule for rule in rules_by_code.values() if rule.code.startswith(code)]
    if not rules:
        raise VecheckError(
            f"No rule or metric is called {quote_value(code)}. `vecheck rules` lists the rules. "
            "For those of a plug-in or of another challenge, pass its `contract`."
        )
    return rules


def _serialize_rule(rule: Rule) -> dict[str, object]:
    from vecheck.render.markdown import load_sample_messages

    return {key: getattr(rule, key) for key in _RULE_JSON_KEYS} | {"sample": load_sample_messages().get(rule.code)}


def _print_rules(console: TerminalConsole, rules: list[Rule]) -> None:
    """Print a table of several rules, or the details of a single one."""
    from vecheck.render.terminal_tables import print_table

    if len(rules) == 1:
        _print_rule_details(console, rules[0])
    else:
        rows = ([rule.code, rule.severity, rule.explanation] for rule in rules)
        print_table(console, ["code", "severity", "what it finds"], rows)


def _print_rule_details(console: TerminalConsole, rule: Rule) -> None:
    from vecheck.render.markdown import format_fix_hint, load_sample_messages

    console.print_line(f"{rule.code} ({rule.severity})", style="bold")
    console.print_line(rule.explanation, indent=2)
    if rule.reason:
        console.print_line(f"Why it matters: {rule.reason}", indent=2)
    if sample_message := load_sample_messages().get(rule.code):
        console.print_line(f"Sample message: {sample_message}", indent=2, style="dim")
    console.print_line(f"> {rule.standalone_remedy}", indent=2, style="green")
    console.print_code(rule.script, 6)
    if rule.fix:
        console.print_line(f"> {format_fix_hint(rule)}", indent=2, style="green")


def _explain_metric(name: str, description: str, output_format: str) -> None:
    from vecheck.cli.output import write_result

    def print_description(console: TerminalConsole, _: object) -> None:
        console.print_line(f"{name} (metric)", style="bold")
        console.print_line(description, indent=2)

    result = {"schema_version": 1, "metric": name, "meaning": description}
    write_result(result, "json" if output_format == "json" else "text", print_description)


def _explain_rules(rules: list[Rule], output_format: str) -> None:
    from vecheck.cli.output import write_result
    from vecheck.render.markdown import render_rule_reference

    if output_format == "markdown":
        print(render_rule_reference(rules), end="")
    else:
        result = {"schema_version": 1, "rules": [_serialize_rule(rule) for rule in rules]}
        write_result(result, output_format, lambda console, _: _print_rules(console, rules))


def run_command(options: Namespace) -> int:
    """Explain the metric or the rules that CODE selects."""
    from vecheck.config.resolver import ContractResolver
    from vecheck.scoring.metrics import get_metric_descriptions

    contract = ContractResolver(options.contract).resolve_contract()
    descriptions = get_metric_descriptions(contract)
    metric_name = next((name for name in descriptions if name.lower() == options.code), None)
    if metric_name:
        _explain_metric(metric_name, descriptions[metric_name], options.format)
    else:
        _explain_rules(_select_rules(options.code, contract), options.format)
    return 0
