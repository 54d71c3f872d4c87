"""Emitting, compiling and loading LLVM IR, for any target."""
