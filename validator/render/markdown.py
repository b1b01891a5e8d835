"""The Markdown rule reference, generated from the rule registry."""

import json
from functools import cache
from pathlib import Path
from textwrap import fill

from vecheck.defaults import LOSSY_REPAIR_STEPS
from vecheck.rules import Rule

RULE_SAMPLES_PATH = Path(__file__).with_name("rule_samples.json")  # `make docs` writes it
_INTRODUCTION = """# Rules

Each finding in a report has the code of a rule. This page says what the rule finds, why that matters, and what to do.
`vecheck rules CODE` shows the same in the terminal. `make docs` makes the page from the rules themselves, and each
sample is the message that a small, deliberately broken file gets.

An error makes a file `invalid`, and a warning makes it `suspect`. A note does not change the verdict. The severity
below is the usual one. Under `T1`, and under any contract that sets `expression.enforce`, a mistake of scale that
vecheck can name is an error. A contract's `[severity]` table can change the severity of a rule, unless the rule is
marked "under every contract". The scorer itself refuses those files.

Python in a remedy assumes that your prediction is in `adata`. The [glossary](glossary.md) explains the terms.
"""


@cache
def load_sample_messages() -> dict[str, str]:
    """Return an example finding message for each built-in rule, by code."""
    messages_by_code: dict[str, str] = json.loads(RULE_SAMPLES_PATH.read_text(encoding="utf-8"))
    return messages_by_code


def format_fix_hint(rule: Rule) -> str:
    """Format the sentence that names the `vecheck fix` command for `rule`, with `--allow` for a lossy step."""
    command = f"vecheck fix --allow {rule.fix}" if rule.fix in LOSSY_REPAIR_STEPS else "vecheck fix"
    return f"If the file can be fixed safely, `{command}` writes a fixed copy."


def _format_severity(rule: Rule) -> str:
    if not rule.allows_verdict:
        return "No verdict"
    return "Error under every contract" if rule.scorer_refuses else rule.severity.capitalize()


def _render_rule_section(rule: Rule) -> str:
    paragraphs = [f"### {rule.code}", f"**{_format_severity(rule)}.** {rule.explanation}"]
    if sample_message := load_sample_messages().get(rule.code):
        paragraphs.append(f"```text\n{fill(sample_message, 100, break_on_hyphens=False)}\n```")
    if rule.reason:
        paragraphs.append(f"**Why it matters.** {rule.reason}")
    paragraphs.append(f"**What to do.** {rule.standalone_remedy}")
    if rule.script:
        paragraphs.append(f"<!-- not run -->\n```python\n{rule.script}\n```")
    if rule.fix:
        paragraphs.append(format_fix_hint(rule))
    return "\n\n".join(paragraphs) + "\n"


def render_rule_reference(rules: list[Rule]) -> str:
    """Render docs/rules.md, with one section per topic."""
    rules_by_topic: dict[str, list[Rule]] = {}
    for rule in rules:
        rules_by_topic.setdefault(rule.topic, []).append(rule)
    sections = [_INTRODUCTION, "Topics: " + ", ".join(f"[{topic}](#{topic})" for topic in rules_by_topic) + ".\n"]
    for topic, topic_rules in rules_by_topic.items():
        sections += [f"## {topic}\n", *map(_render_rule_section, topic_rules)]
    return "\n".join(sections)
