"""Rule registration, and the documentation that is generated from the registry."""

from dataclasses import fields

import pytest

from tests.support import REPOSITORY_ROOT
from vecheck.render.markdown import load_sample_messages, render_rule_reference
from vecheck.rules import RULE_REGISTRY, Rule, list_rules, registry
from vecheck.rules.registry import register_rule


def check_nothing(profile, contract):
    """The explanation,
    on two lines.

    The reason.
    """
    yield from ()


@pytest.fixture
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "RULE_REGISTRY", {})
    return registry.RULE_REGISTRY


def test_register_rule_stores_options_and_docstring(empty_registry):
    assert register_rule("cells-odd", remedy="Drop a cell.", fix="subsample")(check_nothing) is check_nothing
    assert empty_registry["cells-odd"] == Rule(
        code="cells-odd",
        check=check_nothing,
        explanation="The explanation, on two lines.",
        reason="The reason.",
        remedy="Drop a cell.",
        fix="subsample",
    )


@pytest.mark.parametrize(
    ("code", "fix", "expected_message"),
    [
        ("cells-count", None, "'cells-count' is already registered"),
        ("cell-odd", None, "one of the topics"),
        ("cells-odd", "mend", "must be a repair step, got 'mend'"),
    ],
)
def test_register_rule_rejects_invalid_argument(code, fix, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        register_rule(code, remedy="Drop a cell.", fix=fix)


def test_register_rule_rejects_unknown_option():
    with pytest.raises(TypeError, match="'supressed_by'"):
        register_rule("cells-odd", remedy="Drop a cell.", supressed_by=())


def test_register_rule_rejects_docstring_without_reason(empty_registry):
    with pytest.raises(ValueError, match=r"2 paragraphs .*, got 1"):
        register_rule("cells-odd", remedy="Drop a cell.", docstring="Only an explanation.")(check_nothing)
    assert not empty_registry


def test_rule_fields_are_keyword_only():
    assert all(field.kw_only for field in fields(Rule))


def test_suppressed_by_names_registered_rules():
    assert {code for rule in RULE_REGISTRY.values() for code in rule.suppressed_by} <= set(RULE_REGISTRY)


@pytest.mark.parametrize("code", RULE_REGISTRY)
def test_rules_command_shows_sample_message_and_reason(code, run_cli):
    output = run_cli("rules", code).stdout
    assert all(text in output for text in (load_sample_messages()[code], RULE_REGISTRY[code].reason))


def test_rule_reference_is_up_to_date():
    assert (REPOSITORY_ROOT / "docs/rules.md").read_text() == render_rule_reference(list_rules()), "run `make docs`"
