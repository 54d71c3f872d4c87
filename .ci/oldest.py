"""Prints pip's constraints for the oldest version of each dependency that pyproject.toml allows."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in map(Requirement, [*project["dependencies"], *extras["onnx"], *extras["scipy"]]):
    (floor,) = (each.version for each in requirement.specifier if each.operator == ">=")
    print(f"{requirement.name}=={floor}")
