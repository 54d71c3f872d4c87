"""Tunes a program that calls a BLAS by running it under the preloaded library, with no source and no tracing.

options       checks of what the user passes
process       a command's words, and one run of it
result_files  the files that a command writes, kept fresh for each run and put back afterwards
text          the numbers in what a program prints
tables        which of those numbers belong together, and how exactly they are printed
reference     a plain run's results, and a metric's scores against them
samples       a sample command, and every run that it has had
sites         the sites that the samples reach, and their levels
evaluator     times and errors for the strategies of `motune.search`
limits        the guard's limits
reporting     the report
tuning        from commands to a `TunedCommand`
tuned         the result, which runs, saves and exports
"""
