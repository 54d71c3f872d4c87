"""The text form of graphs, which `docs/ir.md` specifies."""
