"""The import rules of the ONNX front end, each of which expresses an ONNX operator in the IR's operators.

Importing this package imports all its modules, whose `@rule` decorators fill the table in `table.py`.
"""

from motune.system import import_submodules

import_submodules(__name__)
