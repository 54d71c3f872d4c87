"""The compiler's graph-to-graph passes, one to a file, and the pass manager (`manager.py`).

Importing this package registers every pass by name. `driver/pipeline.py` puts them in order.
"""

from motune.system import import_submodules

import_submodules(__name__)
