"""The SSA intermediate representation: types, operators, graphs, their text form and their meaning."""
