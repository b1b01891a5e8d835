"""The argument parsers, their help, and the option names in error messages."""

import argparse
import pkgutil
import re

import pytest

import vecheck.cli
from vecheck.cli import COMMAND_GROUPS, COMMAND_SUMMARIES, build_parser, name_options
from vecheck.schemas import VecheckError


@pytest.mark.parametrize("columns", ["40", "80", "200"])
def test_help_lists_commands_under_group_headings(run_cli, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", columns)
    result = run_cli("--help")
    sections = re.findall(r"^(\S.*):\n((?: .*\n)+)", result.stdout, re.MULTILINE)
    entries = [(heading, re.findall(r"^  (\w+)", body, re.MULTILINE)) for heading, body in sections]
    assert result.exit_status == 0
    assert entries == [*((heading, list(group)) for heading, group in COMMAND_GROUPS.items()), ("options", [])]
    assert entries[0][1] == ["check", "fix", "score", "demo"]
    assert all(summary in " ".join(result.stdout.split()) for summary in COMMAND_SUMMARIES.values())


def test_command_groups_list_every_command_module_once():
    module_names = {module.name for module in pkgutil.iter_modules(vecheck.cli.__path__)} - {
        "options",
        "output",
        "startup",
    }
    assert sorted(command for group in COMMAND_GROUPS.values() for command in group) == sorted(module_names)


def test_version_option_prints_version(run_cli):
    assert run_cli("--version") == (0, f"vecheck {vecheck.__version__}\n", "")


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("", "required: COMMAND"),
        ("chek a.h5ad", "invalid choice: 'chek'"),
        ("--quiet check a.h5ad", "unrecognized arguments: --quiet"),
        ("-- check a.h5ad", "COMMAND must be the first argument"),
    ],
)
def test_main_requires_command_as_first_argument(run_cli, command_line, expected_message):
    result = run_cli(command_line)
    assert (result.exit_status, expected_message in result.stderr) == (2, True)


@pytest.mark.parametrize("command", COMMAND_SUMMARIES)
def test_command_help_prints_usage(run_cli, command):
    assert f"usage: vecheck {command}" in run_cli(f"{command} --help").stdout


def test_build_parser_parses_command_arguments():
    options = build_parser("fix").parse_args(["a.h5ad", "-o", "b.h5ad", "--allow", "Renormalize"])
    assert (options.file.name, options.output.name, options.allow) == ("a.h5ad", "b.h5ad", ["renormalise"])


def test_build_parser_rejects_unknown_command():
    with pytest.raises(KeyError, match="options"):
        build_parser("options")


def iterate_actions(parser):
    for action in parser._actions:
        yield action
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from iterate_actions(subparser)


@pytest.mark.parametrize("command", COMMAND_SUMMARIES)
def test_build_parser_gives_every_argument_help(command):
    assert [action.dest for action in iterate_actions(build_parser(command)) if not action.help] == []


@pytest.mark.parametrize("force_color", ["", "1"])
@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("score", "`subsample` must be in (0, 1], got 2", "--subsample must be in (0, 1], got 2"),
        ("score", "Pass `target` and `reference`.", "Pass --target and --reference."),
        ("fix", "Choose another name, or pass `force=True`.", "Choose another name, or pass --force."),
        ("intake", "Pass `dry_run=True`.", "Pass --dry-run."),
    ],
)
def test_name_options_replaces_parameters(monkeypatch, command, message, expected, force_color):
    monkeypatch.setenv("FORCE_COLOR", force_color)
    assert name_options(message, build_parser(command)) == expected


@pytest.mark.parametrize(
    "message", ["`against`", "`files`", "`seed`", "`force=False`", "`vecheck rules`", "subsample", "--subsample"]
)
def test_name_options_keeps_text_that_names_no_option(message):
    assert name_options(message, build_parser("score")) == message


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("skill", "--contract `genes`"),
        ("contract export T1 -o out", "--contract --genes"),
        ("contract diff T1 T1", "`contract` `genes`"),
        ("genes add genes.txt", "--contract `genes`"),
    ],
)
def test_main_names_options_of_innermost_parser(run_cli, monkeypatch, command_line, expected):
    def raise_error(_):
        raise VecheckError("`contract` `genes`")

    monkeypatch.setattr(f"vecheck.cli.{command_line.split()[0]}.run_command", raise_error)
    assert run_cli(command_line) == (2, "", f"vecheck: {expected}\n")
