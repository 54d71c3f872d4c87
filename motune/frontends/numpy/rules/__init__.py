"""The tracing rules of the NumPy front end, each of which records one NumPy or SciPy function as IR operators.

The tracer runs the user's function on proxy arrays, and looks up a rule for each call that it intercepts. Importing
this package imports all its modules, whose `@rule` decorators fill the table in `table.py`.
"""

from motune.system import import_submodules

import_submodules(__name__)
