"""Output of results to the console or a file, and progress indicators."""

import io
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from vecheck.fileio.outputs import require_safe_output_path, write_text_atomically
from vecheck.fileio.recognition import OutputKind
from vecheck.render import infer_format, render_result
from vecheck.render.terminal import TerminalConsole
from vecheck.schemas.text import escape_unprintable

if TYPE_CHECKING:
    from rich.progress import Progress

_PROGRESS_BAR_DELAY_SECONDS = 0.7


def print_message(line: str) -> None:
    """Print `line` to stdout, with unprintable characters escaped."""
    print(escape_unprintable(line))


def validate_output_option(options: Namespace, output_kind: OutputKind, input_paths: list[Path | None]) -> None:
    """Reject an --output that is an input of the command or may not be replaced. Call it before any work starts."""
    if options.output:
        from vecheck.config.resolver import ContractResolver

        resolver = ContractResolver(options.contract, options.genes)
        for path in input_paths:
            resolver.resolve_contract(path)
        require_safe_output_path(
            options.output, output_kind, [*input_paths, *resolver.dependency_paths], force=options.force
        )


def resolve_output_format(output_format: str | None, output_path: Path | None) -> str:
    """Return `output_format` if it is set, else the format that the suffix of `output_path` selects, else "text"."""
    return output_format or infer_format(output_path.suffix if output_path else "") or "text"


def write_result[R](
    result: R,
    output_format: str | None,
    print_text: Callable[[TerminalConsole, R], None],
    output_path: Path | None = None,
) -> None:
    """Write `result` to `output_path`, or to stdout if that is None.

    `print_text` renders the text format. For any other format, only its renderer is imported.
    """
    output_format = resolve_output_format(output_format, output_path)
    file = sys.stdout if output_path is None else io.StringIO()
    if output_format == "text":
        print_text(TerminalConsole(file, unstyled=output_path is not None), result)
    else:
        with show_spinner("Drawing") if output_format == "html" else nullcontext():
            rendered = render_result(result, output_format)
        file.write(rendered)
    if output_path and isinstance(file, io.StringIO):
        write_text_atomically(output_path, file.getvalue())


@contextmanager
def show_progress_bar(
    description: str, *, show_immediately: bool = False
) -> Iterator[Callable[[int, int], None] | None]:
    """Yield a callback `(completed_count, step_count)` that updates a bar, or None if stderr is not a terminal.

    The bar appears at the first update after a short delay, or at once with `show_immediately`.
    """
    if not sys.stderr.isatty():
        yield None
        return
    start_time = time.monotonic()
    progress_bar: Progress | None = None

    def update_progress(completed_count: int, step_count: int | None) -> None:
        nonlocal progress_bar
        if progress_bar is None and (show_immediately or time.monotonic() - start_time > _PROGRESS_BAR_DELAY_SECONDS):
            progress_bar = stack.enter_context(_create_progress_bar(description))
        if progress_bar is not None:
            progress_bar.update(progress_bar.task_ids[0], completed=completed_count, total=step_count)

    with ExitStack() as stack:
        if show_immediately:  # the first step may take minutes
            update_progress(0, None)
        yield update_progress


def _create_progress_bar(description: str) -> Progress:
    from rich.console import Console
    from rich.progress import Progress

    progress_bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    progress_bar.add_task(description, total=None)
    return progress_bar


@contextmanager
def show_spinner(description: str) -> Iterator[None]:
    """Show a spinner on stderr, if it is a terminal, with a progress bar once the work reports its progress."""
    with ExitStack() as stack:
        if sys.stderr.isatty():
            from rich.console import Console

            from vecheck.threads import PROGRESS_LISTENER

            status = stack.enter_context(Console(stderr=True).status(description))
            progress_bar = _create_progress_bar(description)

            def update_progress(completed_count: int, step_count: int) -> None:
                progress_bar.update(progress_bar.task_ids[0], completed=completed_count, total=step_count)
                status.update(progress_bar)

            stack.enter_context(PROGRESS_LISTENER.set(update_progress))
        yield
