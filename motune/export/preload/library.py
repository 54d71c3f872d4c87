"""Sets up the environment variables and temporary files for one run of a program under the `LD_PRELOAD` library.

The library intercepts BLAS calls. It reads the *plan*, which gives each call site a precision level, from the file in
`$MOTUNE_PLAN`, and records a *trace* of the calls in the file in `$MOTUNE_TRACE`. The caller starts the program itself.
"""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from motune.errors import TemporaryFolderError
from motune.export.preload.encoding import empty_trace, encode_plan
from motune.export.preload.records import Plan, Trace
from motune.export.preload.traces import read_trace
from motune.levels import BlockedLevel

#: The dynamic linker splits LD_PRELOAD at spaces and colons, expands names after a dollar, and has no escapes.
_SPECIAL = re.compile(r"[ :$]")
#: The library's control variables, which a run must not inherit.
_VARIABLES = "MOTUNE_PLAN", "MOTUNE_TRACE", "MOTUNE_FORCE"


@dataclass(frozen=True)
class Library:
    """A built library file, and the precision levels that it has kernels for."""

    path: Path
    levels: tuple[BlockedLevel, ...]

    @contextlib.contextmanager
    def prepare(
        self,
        plan: Plan | None = None,
        *,
        survey: bool = False,
        environment: Mapping[str, str] | None = None,
    ) -> Iterator[Run]:
        """Yields a `Run` with the environment for one command. Its temporary files are deleted when the block ends.

        The library's variables are added to `environment`, which defaults to this process's. With `survey`, the program
        runs at full precision while the library tries every level on copies of the operands.
        """
        variables = dict(os.environ if environment is None else environment)
        for name in _VARIABLES:
            variables.pop(name, None)
        with contextlib.suppress(OSError):
            os.utime(self.path)  # Marks the library as used, since the build cache evicts by modification time.
        with contextlib.ExitStack() as files:
            try:
                folder = Path(files.enter_context(_temporary_folder()))
                # A path that LD_PRELOAD cannot hold is replaced by a symbolic link in the temporary folder.
                if _SPECIAL.search(str(path := self.path)):
                    (path := folder / self.path.name).symlink_to(self.path)
                variables["LD_PRELOAD"] = f"{path} {variables.get('LD_PRELOAD', '')}".rstrip()
                if plan is not None:
                    (folder / "plan").write_bytes(encode_plan(plan, self.levels))
                    variables["MOTUNE_PLAN"] = str(folder / "plan")
                (folder / "trace").write_bytes(empty_trace(survey))
                variables["MOTUNE_TRACE"] = str(folder / "trace")
            except OSError as error:
                raise TemporaryFolderError(
                    f"cannot write a run's temporary files: {error.strerror}; name another folder in $TMPDIR"
                ) from None
            yield Run(variables, folder / "trace", self.levels)


@dataclass(frozen=True)
class Run:
    """The environment for one run of a command, and access to the trace that the run leaves."""

    #: The whole environment for the command.
    environment: dict[str, str]
    _trace: Path
    _levels: tuple[BlockedLevel, ...]

    def trace(self) -> Trace:
        """Reads what the command and its child processes have recorded so far, even if they crashed."""
        return read_trace(self._trace.read_bytes(), self._levels)


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """Creates a temporary folder whose path has no character that is special in LD_PRELOAD."""
    parent = os.path.abspath(tempfile.gettempdir())
    return tempfile.TemporaryDirectory(prefix="motune-", dir="/tmp" if _SPECIAL.search(parent) else parent)
