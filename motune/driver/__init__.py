"""The compiler driver: it takes a program from its sample calls to graphs, compiled code and a report.

`pipeline` orders the passes, `captures` turns the samples into graphs, `variants` compiles and runs one graph, and
`dispatch` picks the compiled code for each call. The other modules check options, read sample files and fill the
report.
"""
