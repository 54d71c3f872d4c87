"""Prints results as Markdown tables, each figure beside its target."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def show(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console(width=200, markup=False, highlight=False).print(title, table)


def at_least(figure: float, target: float | None) -> str:
    return "" if target is None else f"≥ {target:g}{'' if figure >= target else ' MISSED'}"


def at_most(figure: float, target: float | None) -> str:
    return "" if target is None else f"≤ {target:g}{'' if figure <= target else ' MISSED'}"
