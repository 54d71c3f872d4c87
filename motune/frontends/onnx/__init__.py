"""The ONNX front end.

reading   a file to a model; only it needs the `onnx` package
model     a model as plain data, whatever the shapes of its inputs
support   what stands in the way of importing one
importer  a model to a graph, for one set of input shapes
values    the tensors that rules compute with, and the folding of those that need no input
rules     each ONNX operator, in terms of the IR
program   a model as something to call and to tune
"""

from motune.frontends.onnx.program import ModelProgram, open_model
