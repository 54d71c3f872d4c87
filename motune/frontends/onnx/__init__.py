"""The ONNX front end: it reads a model file, and imports the model as an IR graph for given input shapes.

reading       parses and validates a file, and converts it to a `Model`; `inlining` first checks its inlined size
model         a model as plain data, independent of the shapes of its inputs
support       finds the operators, opsets and attributes that cannot be imported
importer      converts a model to a graph, for one set of input shapes
rules         each ONNX operator in terms of the IR's operators; `loops` builds the loops that they need
builder       the graph builder that rules write to, which folds constants; `shape_values` folds symbolic shapes
program       wraps a model as a program to call and to tune
reference     runs the model in another runtime, and `agreement` compares its outputs with the import's

Only `reading`, `inlining` and `reference` need the `onnx` package.
"""

from motune.frontends.onnx.program import ModelProgram, open_model
