"""The PyTorch front end. It exports a module to ONNX, and the ONNX front end then imports that model as a graph.

tensors      converts a call's tensors to arrays, and results back to tensors
export       one export of a module as plain data, with the conditions under which it is valid
exporter     runs the module and PyTorch's exporter; only it and `differences` import `torch`
conditions   translates the exporter's assumptions about input sizes into motune's conditions
differences  finds where a module and its imported export first differ, for the error message
likely       guesses the other input sizes that a saved module should have exports for
program      wraps a module as a program to call and to tune
"""

from motune.frontends.torch.program import ModuleProgram, is_module, open_module
