"""The PyTorch front end. It exports a module to ONNX, and leaves the rest to that front end.

tensors      a call's tensors as arrays, and back
export       one export of a module as plain data, and the calls that it holds for
exporter     runs the module and PyTorch's exporter; only it and `differences` import `torch`
conditions   what the exporter assumed of the sizes
differences  where a module and the import of its export first differ
likely       the other sizes that a saved module should have exports for
program      a module as something to call and to tune
"""

from motune.frontends.torch.program import ModuleProgram, is_module, open_module
