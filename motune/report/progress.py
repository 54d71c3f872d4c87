"""A progress bar for the search. It shows on a terminal's standard error or in a notebook, and nowhere else."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function that takes the activity, the runs so far and the runs expected."""
    console = Console(stderr=True)
    # It redraws only when told to, since a thread that drew on its own would disturb the timing.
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
