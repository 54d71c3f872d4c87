"""Imports the user's Python code that the command line names: programs, custom metrics and plug-ins.

It also has `warn`, with which all subcommands print their warnings.
"""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import typer

from motune.errors import ArgumentError, MotuneError


@contextlib.contextmanager
def user_code(plugins: Iterable[Path] | None = None) -> Iterator[UserCode]:
    """Loads the plug-ins, and yields a loader for the block in which a subcommand runs the user's code.

    Anything that the user's code prints goes to standard error, so as not to mix with the subcommand's output. An
    exception that passes through that code becomes an `ArgumentError` that names the user's line.
    """
    code = UserCode()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            for plugin in plugins or ():
                code.module(plugin)
            yield code
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) in code.modules]
        if isinstance(error, MotuneError) or not frames:
            raise
        raise ArgumentError(f"{frames[-1].filename}:{frames[-1].lineno}: {type(error).__name__}: {error}") from error


class UserCode:
    """Loads the user's Python files, each once."""

    def __init__(self) -> None:
        self.modules: dict[Path, ModuleType] = {}

    def function(self, reference: str) -> Callable[..., Any]:
        """Returns the callable that `file.py:function` or `package.module:function` names."""
        place, _, name = reference.rpartition(":")
        if not name or not (place.endswith(".py") or all(map(str.isidentifier, place.split(".")))):
            raise ArgumentError(
                f"{reference!r} does not name a function; write file.py:function or package.module:function"
            )
        module = self.module(Path(place)) if place.endswith(".py") else self._imported(place, Path.cwd())
        function = getattr(module, name, None)
        if not callable(function):
            raise ArgumentError(f"{place} has no function {name!r}; name one that it defines at its top level")
        return function  # type: ignore[no-any-return]

    def metric(self, reference: str) -> str | Callable[..., Any]:
        """Returns a built-in metric's name unchanged, or the function that `file.py:function` names."""
        return self.function(reference) if ":" in reference else reference

    def module(self, file: Path) -> ModuleType:
        """Loads a Python file. A file in a package is imported under its full name, so its relative imports work."""
        path = file.resolve()
        # The packages that enclose the file, from the innermost out.
        packages = [*itertools.takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents)]
        if packages and path.suffix == ".py" and path.is_file():
            # As under `python file.py`, the file may also import its neighbours by their bare names.
            sys.path.append(str(path.parent))
            parts = path.with_suffix("").relative_to(root := packages[-1].parent).parts
            if all(map(str.isidentifier, parts)) and _is_found_in(root, parts[0]):
                return self._imported(".".join(parts).removesuffix(".__init__"), root)
        if path not in self.modules:
            # The prefix keeps a file such as random.py from hiding the module of that name.
            spec = importlib.util.spec_from_file_location(f"_motune_{path.stem}", path)
            if not spec:
                raise ArgumentError(f"{file} is not a Python file; its name must end in .py")
            module = self.modules[path] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            try:
                code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
            except OSError as error:
                raise ArgumentError(f"cannot read {file}: {error.strerror}") from None
            except (SyntaxError, ValueError) as error:
                raise ArgumentError(f"{file} is not valid Python: {error}") from None
            # This lets the file import its neighbours, as it could under `python file.py`.
            sys.path.append(str(path.parent))
            exec(code, vars(module))
        return self.modules[path]

    def _imported(self, name: str, root: Path) -> ModuleType:
        """Imports a module as `python -m` would in the folder `root`."""
        sys.path.insert(0, str(root))
        try:
            module = importlib.import_module(name)
        except (Exception, SystemExit) as error:
            # The missing module is this one or a package around it, and not something that it imports.
            if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
                raise ArgumentError(f"there is no module {name} here or installed; check its name") from None
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = name if isinstance(error, SyntaxError) else f"{frame.filename}:{frame.lineno}"
            raise ArgumentError(f"{place}: {type(error).__name__}: {error}") from error
        self.modules[Path(module.__file__ or name)] = module
        return module


def _is_found_in(root: Path, package: str) -> bool:
    """Whether importing `package` would load it from `root`: false if a namesake from elsewhere is already loaded."""
    return package not in sys.modules or str(root / package) in getattr(sys.modules[package], "__path__", ())


def warn(*messages: str) -> None:
    for message in messages:
        typer.echo(f"warning: {message}", err=True)
