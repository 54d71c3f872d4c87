"""The passes, one to a file. Importing this package registers them. `driver/pipeline.py` puts them in order."""

from motune.system import import_submodules

import_submodules(__name__)
