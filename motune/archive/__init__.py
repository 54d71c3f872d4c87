"""Saves a tuned program to a `.motune` file, and loads it again. `docs/formats.md` specifies the format.

The file is a zip of JSON, IR text and arrays. It holds no code, and loading it executes nothing from it.

contents   the in-memory form of what a file holds
container  the zip and its `.npy` members, read in no more memory than the file's size
manifest   the schema of `manifest.json`
guards     the limits of the run-time error check, to and from the manifest
values     a function's arguments and results as JSON
models     an ONNX model as JSON and arrays
modules    a PyTorch module, as the ONNX models that were exported from it
commands   a tuned executable, whose file has only a manifest and a report
writing    writes `Contents` to a file
reading    reads a file into `Contents`
"""

from motune.archive.commands import CommandContents, SiteChoice, write_command
from motune.archive.contents import Contents, Origin
from motune.archive.reading import read
from motune.archive.writing import write
