"""Matrix products on the CPU: one driver, one tile generator and two packers serve every level and target.

The loop nest, from the outside in:

    slabs of K                 steps of the schedule; A's part is packed once and waits in L3
      blocks of B's columns    tasks; the block is packed into the thread's scratch and stays in L2
        rows of a tile         their packed values stay in L1
          panels of the block  one call of the tile kernel, whose sums stay in registers

Operands are converted, scaled and rounded while they are packed, and sums are scaled back as a tile is stored,
so a lower level costs no pass over memory of its own. A constant operand is packed once, ahead of time.

Under a guard, each operand is sketched as it is packed and each tile as it is stored, and a last step judges them.
"""
