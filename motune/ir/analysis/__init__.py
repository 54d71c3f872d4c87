"""Analyses of a graph, which passes, the search and the back ends share. None of them changes the graph.

They find its matrix products and the data flow between them (`sites`), its constant operands (`constants`), the
stopping tests of its loops (`convergence`) and its linear solves (`solves`).
"""
