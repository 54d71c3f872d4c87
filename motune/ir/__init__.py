"""The SSA intermediate representation: types, operators, graphs, their text form and their meaning."""

# The parser knows every operator that has been defined.
from motune.ir import bundles, effects, indexing, integers, ledger, linalg, operators, windows  # noqa: F401
