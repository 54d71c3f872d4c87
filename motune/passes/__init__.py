"""The passes, one to a file. Importing this package registers them. `driver/pipeline.py` puts them in order."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
