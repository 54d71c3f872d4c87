"""Emits, compiles and loads LLVM IR through llvmlite, for the CPU, GPU and bare-metal back ends."""
