"""NumPy's functions in terms of the IR's operators. Importing this package fills the table in `table.py`."""

from motune.system import import_submodules

import_submodules(__name__)
