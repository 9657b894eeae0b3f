"""Other packages' quantized matrices, with their own levels exactly.

`formats` says which tensors hold a matrix, and `fields` how a tensor holds its numbers. `finding` tells a checkpoint's
matrices apart, `packed` reads one, and `export` is the way back. `estimate` does without the tensors.
"""
