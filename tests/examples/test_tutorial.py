"""Runs the code of `docs/tutorial.md`, and the commands of `docs/architecture.md`, as a reader would."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", (ROOT / "docs" / page).read_text("utf-8"), re.MULTILINE | re.DOTALL)


def shell(script, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=os.environ | {"PATH": path}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_the_tutorial_runs_from_the_function_to_the_executable(tmp_path):
    code = {kind: "".join(text for each, text in blocks("tutorial.md") if each == kind) for kind in ("python", "sh")}
    (tmp_path / "tutorial.py").write_text(code["python"], "utf-8")
    printed = shell(f"python tutorial.py\n{code['sh']}", tmp_path)
    assert "within the budget of 0.001" in printed
    assert [path.suffix for path in (tmp_path / "out").iterdir()] == [".npy"]


def test_the_walk_through_shows_what_the_passes_print():
    """A line of the page may end early in `…`, and a line of `…` stands for any number of them."""
    found = blocks("architecture.md")
    pairs = [(command, shown) for (kind, command), (_, shown) in itertools.pairwise(found) if kind == "sh"]
    assert len(pairs) >= 5
    for command, shown in pairs:
        assert re.search(
            ".*".join(re.escape(part.strip()) for part in shown.split("…")), shell(command, ROOT), re.DOTALL
        )
