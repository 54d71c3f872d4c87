"""Products with a constant of a few bits. `motune.levels.low_bit` states what they compute.

    prepare     each vector becomes int8 tables or values, block by block
    multiply    for each tile of lines, and each vector:
                    for each group of 128 along K:
                        for each strip of the tile:  two blocks of integer sums, then the group's steps and lows
    estimate    under a guard

A *strip* is as many lines as a vector has bytes. The codes lie in the very order in which they are read, so the weights
are one stream. A `Method` supplies all that differs between look-ups and dot instructions, for every width.
"""
