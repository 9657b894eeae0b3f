"""Other packages' quantized matrices, with their own levels exactly.

`formats` says which tensors hold a matrix, and `fields` how a tensor holds its numbers. `packed` finds one matrix and
reads it, `stacks` gives the matrices of a parameter one type, and `export` is the way back.
"""
