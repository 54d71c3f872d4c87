"""Each ONNX operator, in terms of the IR. Importing this package fills the table in `table.py`."""

from motune.system import import_submodules

import_submodules(__name__)
