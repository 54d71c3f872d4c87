"""What the command line adds to tuning and running a command: signals, exit statuses and warnings."""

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

#: A shell gives a process that a signal killed this status, plus the signal's number.
_KILLED = 128


def run_command(tuned: TunedCommand, command: str) -> int:
    """The command's exit status. It has this process's streams and other descriptors, and Ctrl-C is its to handle."""
    with warnings_as_messages(), exiting_on_signals(), _handling(lambda number, frame: None, signal.SIGINT):
        status = tuned.run(command, close_fds=False).returncode
    return status if status >= 0 else _KILLED - status


def check_command_output(
    output: Path | None, commands: Iterable[str], inputs: Iterable[Path], results: Iterable[Path]
) -> None:
    """As `check_output`, where any word of a command may name an input."""
    words = (word for command in commands for word in Command.parse(command).words)
    check_output(output, [*inputs, *(Path(word) for word in words if os.path.isfile(word))])
    if output and os.path.realpath(output) in map(os.path.realpath, results):
        raise ArgumentError(f"{output} is one of the command's results; save the tuned command to another file")


def exiting_on_signals() -> contextlib.AbstractContextManager[None]:
    """Turns a request to terminate into an exception, so that the command is stopped and its files are put back."""

    def leave(number: int, frame: FrameType | None) -> None:
        raise SystemExit(_KILLED + number)

    return _handling(leave, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def warnings_as_messages() -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always", category=MotuneWarning) as caught:
        yield
    warn(*(str(each.message) for each in caught or ()))


@contextlib.contextmanager
def _handling(handler: Callable[[int, FrameType | None], None], *signals: signal.Signals) -> Iterator[None]:
    """A signal that is ignored, as under `nohup`, stays so."""
    with contextlib.ExitStack() as handlers:
        for number in signals:
            if signal.getsignal(number) is not signal.SIG_IGN:
                handlers.callback(signal.signal, number, signal.signal(number, handler))
        yield
