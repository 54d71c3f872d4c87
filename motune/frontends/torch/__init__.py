"""The PyTorch front end. It exports a module to ONNX, and leaves the rest to that front end.

tensors     a call's tensors as arrays, and back
export      one export of a module as plain data, and the calls that it holds for
exporter    runs the module and PyTorch's exporter; only it imports `torch`
conditions  what the exporter assumed of the sizes
program     a module as something to call and to tune
"""

from motune.frontends.torch.program import ModuleProgram, is_module, open_module
