"""Back ends: they turn a graph into machine code. Only this package imports llvmlite."""
