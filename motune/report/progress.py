"""Shows a progress bar during tuning, on a terminal's standard error or in a notebook, and nowhere else.

`motune.tune` and `motune.tune_command` open it, and hand its update function to the search as a callback.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Shows the bar during a block, and yields a function of the activity, the runs so far and the runs expected."""
    console = Console(stderr=True)
    # The bar redraws only in `update`, since a refresh thread would disturb the search's timings.
    bar = Progress(
        TextColumn("{task.description:<16}"),
        BarColumn(),
        TextColumn("{task.completed} runs"),
        TimeElapsedColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not (console.is_terminal or console.is_jupyter),
    )
    task, shown = bar.add_task("tracing", total=None), ("", 0)

    def update(activity: str, runs: int, expected: int) -> None:
        nonlocal shown
        if shown != (activity, runs):
            shown = activity, runs
            bar.update(task, description=activity, completed=runs, total=max(expected, runs + 1), refresh=True)

    with bar:
        yield update
