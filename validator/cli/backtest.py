"""`vecheck backtest`: score prediction functions on held-out stages."""

import re
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from vecheck.cli.options import (
    add_contract_options,
    add_format_options,
    add_seeds_option,
    add_subsample_option,
    parse_key_value,
)

_FUNCTION_PATTERN = re.compile(r".+:[^\W\d][\w.]*(?<!\.h5ad)")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `vecheck backtest` to `parser`."""
    parser.add_argument(
        "function",
        metavar="[NAME=]MODULE:FUNCTION",
        help="your function predict(stages, time), such as model:predict; give several to rank them",
    )
    parser.add_argument(
        "stages", nargs="+", type=_parse_operand, metavar="E8.5=FILE", help="two or more released stages"
    )
    parser.add_argument("--interpolate", action="store_true", help="hold out each inner stage, and train on all others")
    add_seeds_option(parser)
    add_subsample_option(parser)
    add_contract_options(parser)
    add_format_options(parser, command="backtest", include_output=True)


def _parse_operand(text: str) -> str | tuple[str, str]:
    """Return a further method unchanged, or a stage as its day and its file. argparse cannot separate two lists."""
    is_method = _FUNCTION_PATTERN.fullmatch(text) and not Path(text.partition("=")[2]).is_file()
    return text if is_method else parse_key_value(text)


def _import_methods(arguments: list[str]) -> tuple[dict[str, Any], list[Path]]:
    """Import each `[NAME=]MODULE:FUNCTION`. Return the functions by name, and the files of their modules."""
    from vecheck.schemas.errors import VecheckError

    methods: dict[str, Any] = {}
    module_paths: list[Path] = []
    preloaded_modules = set(sys.modules)
    for argument in arguments:
        name, separator, qualified_name = argument.partition("=")
        if not separator or not name or Path(argument.rpartition(":")[0]).is_file():  # a path can contain "="
            name = qualified_name = argument
        if name in methods:
            raise VecheckError(f"Two methods have the name {name!r}. Name each one, as in NAME=MODULE:FUNCTION.")
        methods[name], paths = _import_function(qualified_name, preloaded_modules)
        module_paths += paths
    return methods, module_paths


def _unload_shadowed_modules(import_directory: Path, preloaded_modules: set[str]) -> None:
    """Unload an earlier method's modules that `import_directory` also has, so that a/model.py is not b/model.py."""
    for name in sys.modules.keys() - preloaded_modules:
        local_path = import_directory / name.partition(".")[0]
        is_local = local_path.with_suffix(".py").is_file() or (local_path / "__init__.py").is_file()
        module_file = getattr(sys.modules[name], "__file__", None) if is_local else None
        if module_file and not Path(module_file).with_suffix("").is_relative_to(local_path):
            del sys.modules[name]


def _import_function(qualified_name: str, preloaded_modules: set[str]) -> tuple[Any, list[Path]]:
    """Import `MODULE:FUNCTION` or `FILE.py:FUNCTION`. Return the function, and its module's file if it has one."""
    from pkgutil import resolve_name

    from vecheck.schemas.errors import VecheckError, print_debug_traceback

    module_name, _, function_name = qualified_name.rpartition(":")
    if not (module_name and function_name):
        raise VecheckError(f"{qualified_name} names no function. Write MODULE:FUNCTION, such as model:predict.")
    import_directory = Path.cwd()
    if module_name.endswith(".py"):
        import_directory = Path(module_name).resolve().parent
        module_name = Path(module_name).stem
    _unload_shadowed_modules(import_directory, preloaded_modules)
    sys.path.insert(0, str(import_directory))  # as `python model.py` would
    try:
        function = resolve_name(f"{module_name}:{function_name}")
    except (Exception, SystemExit) as error:
        print_debug_traceback()
        raise VecheckError(f"{qualified_name} cannot be imported ({type(error).__name__}: {error}).") from error
    module_file = getattr(sys.modules.get(module_name), "__file__", None)
    return function, [Path(module_file)] if module_file else []


def run_command(options: Namespace) -> int:
    """Run the backtest, and return the exit status of the worst verdict among its folds."""
    from vecheck.api.backtest import backtest
    from vecheck.cli.output import show_progress_bar, validate_output_option, write_result
    from vecheck.render.terminal_scores import print_backtest
    from vecheck.schemas import VecheckError
    from vecheck.schemas.report import get_exit_status

    method_arguments = [operand for operand in (options.function, *options.stages) if isinstance(operand, str)]
    stage_arguments = [operand for operand in options.stages if not isinstance(operand, str)]
    stages = {day: Path(file).expanduser() for day, file in stage_arguments}
    if len(stages) < len(stage_arguments):
        raise VecheckError("Two stages have the same day. Give each day once.")
    # Output from the user's code must not corrupt the JSON on stdout.
    with redirect_stdout(sys.stderr), show_progress_bar("Folds", show_immediately=True) as progress:
        methods, module_paths = _import_methods(method_arguments)
        validate_output_option(options, "backtest", [*stages.values(), *module_paths])
        result = backtest(
            methods,
            stages,
            options.contract,
            options.interpolate,
            options.seeds,
            options.subsample,
            genes=options.genes,
            progress=progress,
        )
    write_result(result, options.format, print_backtest, options.output)
    return get_exit_status(fold.report.verdict if fold.report else "unchecked" for fold in result.folds)
