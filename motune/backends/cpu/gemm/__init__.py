"""Matrix products C = A·B on the CPU: one driver, one micro-kernel generator and two packers serve every level.

A *level* is the precision at which a product runs, such as int8 or bf16. K is the axis that is summed over. The loop
nest, from the outside in:

    slabs (ranges) of K        steps of the program's schedule; A's part is packed once and waits in L3
      blocks of B's columns    parallel tasks; the block is packed into the thread's scratch and stays in L2
        rows of a tile         their packed values stay in L1
          panels of the block  one call of the micro-kernel (the "tile kernel"), whose sums stay in registers

Operands are converted, scaled and rounded while they are packed, and sums are scaled back as a tile is stored, so
reduced precision costs no extra pass over memory. A constant operand is packed once, ahead of time.

The *guard* checks a product's error at run time, from *sketches*: sums of rows or columns with random signs. Each
operand is sketched as it is packed and each tile as it is stored, and a last step compares the sketches.
"""
