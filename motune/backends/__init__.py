"""The back ends, which compile an IR graph to machine code. Only this package imports llvmlite.

`cpu/` and `cuda/` are the two main targets, and `bare.py` serves microcontrollers. The other modules here hold the
interface and the lowering that the targets share, and `llvm/` holds the code emitter that all three use.
"""
