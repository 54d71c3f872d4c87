"""The `.motune` file, which `docs/formats.md` specifies. It holds only data, and reading it runs none.

contents   what a file holds
container  the zip and its `.npy` members, read in no more memory than the file's size
manifest   the schema of `manifest.json`
values     arguments and results as JSON
models     an ONNX model as JSON and arrays
commands   a tuned command, which is only a plan and a report
writing    contents to a file
reading    a file to contents
"""

from motune.archive.commands import CommandContents, SiteChoice, write_command
from motune.archive.contents import Contents, Origin
from motune.archive.reading import read
from motune.archive.writing import write
