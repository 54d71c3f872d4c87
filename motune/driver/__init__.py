"""Builds the pipeline, and takes a program through it: its samples, its graphs, their compiled forms and its report."""
