"""Functions that answer questions about a graph without changing it."""
