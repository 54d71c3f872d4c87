"""CPU kernels that multiply vectors by a constant matrix whose weights are quantised to 1 to 8 bits.

`motune.levels.low_bit` states what they compute. A *line* is the row or column of weights that one output sums over,
along K. A weight is stored as an integer *code*, with a scale and an offset for each *group* of 128 along K. A *strip*
is the lines that are processed together, one for each byte of a SIMD register, and a *tile* is a few strips. A product
runs in these stages:

    prepare     each block of 64 values of a vector is rounded to int8, or turned into int8 look-up tables
    multiply    for each tile of lines, and each vector:
                    for each group of 128 along K:
                        for each strip of the tile:  two blocks of integer sums, then the group's scales and offsets
    estimate    the error is predicted, if the run-time error check covers this product

The codes are stored in the order in which they are read, so the weights are one stream. A `Method` supplies all that
differs between table look-ups and dot instructions, for every bit width.
"""
