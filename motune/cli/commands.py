"""Handles signals, exit statuses and warnings when `motune tune` or `motune run` starts an external command.

A *command* here is not a subcommand of `motune`. It is the user's own executable, such as `./solver a.dat`, whose BLAS
calls motune tunes through a preloaded library.
"""

from __future__ import annotations

import contextlib
import os
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType

from motune.cli.loading import warn
from motune.cli.options import check_output
from motune.commands.process import Command
from motune.commands.tuned import TunedCommand
from motune.errors import ArgumentError, MotuneWarning

#: A shell reports a process that a signal killed with this exit status plus the signal's number.
_SIGNAL_STATUS_BASE = 128


def run_command(tuned: TunedCommand, command: str) -> int:
    """Runs a command under its tuned plan, and returns its exit status as a shell would report it.

    The command inherits this process's streams and other descriptors. Ctrl-C is left for the command to handle.
    """
    # SIGINT gets a handler that does nothing, since the command would inherit `SIG_IGN`.
    with warnings_as_messages(), exiting_on_signals(), _signal_handler(lambda number, frame: None, signal.SIGINT):
        status = tuned.run(command, close_fds=False).returncode
    return status if status >= 0 else _SIGNAL_STATUS_BASE - status


def check_command_output(
    output: Path | None, commands: Iterable[str], inputs: Iterable[Path], results: Iterable[Path]
) -> None:
    """Refuses an `output` that cannot be written, or that would overwrite an input or a result of the commands.

    Any word of a command that names an existing file counts as an input.
    """
    words = (word for command in commands for word in Command.parse(command).words)
    check_output(output, [*inputs, *(Path(word) for word in words if os.path.isfile(word))])
    if output and os.path.realpath(output) in map(os.path.realpath, results):
        raise ArgumentError(f"{output} is one of the command's results; save the tuned command to another file")


def exiting_on_signals() -> contextlib.AbstractContextManager[None]:
    """Turns SIGTERM and SIGHUP into `SystemExit`, so that the command is stopped and its files are restored."""

    def leave(number: int, frame: FrameType | None) -> None:
        raise SystemExit(_SIGNAL_STATUS_BASE + number)

    return _signal_handler(leave, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def warnings_as_messages() -> Iterator[None]:
    """Collects the Python warnings that the block raises, and prints them afterwards as `warning:` lines."""
    with warnings.catch_warnings(record=True, action="always", category=MotuneWarning) as caught:
        yield
    warn(*(str(each.message) for each in caught or ()))


@contextlib.contextmanager
def _signal_handler(handler: Callable[[int, FrameType | None], None], *signals: signal.Signals) -> Iterator[None]:
    """Installs a signal handler for the duration of a block. An ignored signal, as under `nohup`, stays ignored."""
    with contextlib.ExitStack() as handlers:
        for number in signals:
            if signal.getsignal(number) is not signal.SIG_IGN:
                handlers.callback(signal.signal, number, signal.signal(number, handler))
        yield
