"""How quickly the page of a very large report opens in Chromium, and answers a click."""

import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, sync_playwright

from benchmarks.tables import at_most, show
from motune.report import Candidate, Report, Site

SITES = 2000
#: Of each figure, the best of this many rounds counts.
_ROUNDS = 3
_LEVELS = {"fp32": (1.0, 4e-7), "int16": (0.55, 1.4e-4), "int8r": (0.35, 1e-2), "int8": (0.3, 1.1e-2)}
#: Each program's code for the site with this index. Layers fold, and unlike lines cannot.
_PROGRAMS: dict[str, Callable[[int], str]] = {
    "250 layers of 8 sites": lambda index: f"MatMul /layer.{index // 8}/{'abcdefgh'[index % 8]}/MatMul",
    "2,000 unlike lines": lambda index: f"x{index} = a @ b",
}
#: A site in the table, a site in the graph, a block that opens, a column's title, and more rows.
_CLICKS = "#table td button", "[data-ids]", "[aria-expanded=false]", "[data-sort=error] button", "#more"
#: Milliseconds from a click until the frame after it has been painted.
_TIME_CLICK = """async (element) => {
    const start = performance.now();
    element.click();
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - start;
}"""


def large_pages() -> None:
    if not (chromium := shutil.which("chromium")):
        print("The report's benchmark needs chromium on PATH.")
        return
    rows = []
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser = playwright.chromium.launch(executable_path=chromium)
        for name, code in _PROGRAMS.items():
            report, path = _report(code), Path(folder, "report.html")
            start = time.perf_counter()
            path.write_text(report.to_html(), "utf-8")
            writing = time.perf_counter() - start
            opening, *clicks = np.min([_measure(browser, path) for _ in range(_ROUNDS)], axis=0)
            click = max(clicks)
            rows.append([
                name,
                f"{writing:.1f}",
                f"{path.stat().st_size / 2**20:.1f}",
                f"{opening:.2f} {at_most(opening, 2)}",
                f"{click:.0f} {at_most(click, 100)}",
            ])  # fmt: skip
    columns = ["Program", "Seconds to write", "MB", "Seconds to open", "Slowest click, ms"]
    show(f"The page of a report with {SITES:,} sites", columns, rows)


def _measure(browser: Browser, path: Path) -> list[float]:
    """The seconds to open the page in a new tab, and then the milliseconds of each click."""
    with browser.new_page() as page:
        start = time.perf_counter()
        page.goto(path.as_uri())
        page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        opening = time.perf_counter() - start
        return [opening, *(page.locator(selector).last.evaluate(_TIME_CLICK) for selector in _CLICKS)]


def _report(code: Callable[[int], str]) -> Report:
    """Each site reads the one before it, and one a little further back."""
    random = np.random.default_rng(0)

    def site(id: int) -> Site:
        seconds, reads = random.uniform(1e-4, 1e-3), (id - int(random.integers(2, 6)), id - 1)
        candidates = tuple(Candidate(name, share * seconds, error) for name, (share, error) in _LEVELS.items())
        chosen = candidates[random.integers(len(candidates))]
        return Site(
            *(id, f"model:{id}", code(id - 1), (128, 384, 384), "gemm", 1, chosen.level, chosen.seconds, chosen.error),
            reason="int8 does not fit the budget left",
            candidates=candidates,
            reads=tuple(source for source in reads if source > 0),
            error_share=random.random() / SITES,
            operators=("LayerNorm", "Add"),
        )

    sites = tuple(map(site, range(1, SITES + 1)))
    return Report("large", "znver3", 1, sites, 5e-2, "rel", "refine", error=4e-2, speedup=1.5, other_seconds=0.1)
