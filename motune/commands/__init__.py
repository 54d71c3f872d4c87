"""Tunes the precision of any program that calls a shared BLAS, with no source and no tracing.

Sample command lines are run many times under motune's `LD_PRELOAD` library, which intercepts their BLAS calls. The
search gives each site (one routine called from one call stack) a precision level, and judges that plan by the numbers
that the program prints or writes. `motune.tune_command` enters the package through `tuning`.

options       validates the user's options
process       parses a command line, and runs it once
result_files  backs up the files that a command writes, and restores them after each run
text          extracts the numbers from a program's printed output
tables        groups those numbers into outputs, and finds how precisely they are printed
reference     holds the results of an unmodified run, and scores other runs against them
samples       runs one sample command, and caches its measurements
sites         lists the sites that the samples reach, and the levels that each can take
evaluator     supplies times and errors to the strategies of `motune.search`
limits        sets the limits past which a call is redone at full precision
reporting     builds the report
tuning        drives the whole search, and returns a `TunedCommand`
tuned         defines `TunedCommand`, which runs, saves and exports the plan
"""
