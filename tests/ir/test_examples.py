"""Runs each program in the top-level `ir/` through the passes on its PASSES line, and then `filecheck`."""

import re
from pathlib import Path

import pytest
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options

from motune.ir.parser import parse
from motune.passes.context import Context
from motune.passes.manager import Pipeline

EXAMPLES = sorted((Path(__file__).parents[2] / "ir").glob("*.moir"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_check_lines_hold(path, tmp_path):
    text = path.read_text()
    graph = parse(text, str(path))
    if passes := re.search(r"^// PASSES: (.*)$", text, re.MULTILINE):
        graph = Pipeline.parse(passes[1]).run(graph, Context())
    output = tmp_path / "output.moir"
    output.write_text(str(graph))
    options = parse_argv_options(["filecheck", str(path), "--input-file", str(output)])
    assert Matcher.from_opts(options).run() == 0
