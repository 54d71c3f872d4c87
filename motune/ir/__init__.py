"""The SSA intermediate representation: types, operators, graphs, their text form and a reference interpreter.

Front ends build it, passes rewrite it and back ends compile it. Start with `op.py` and `graph.py` for the data
structures, and `ops/core.py` for the operators. `docs/ir.md` is the specification.
"""
