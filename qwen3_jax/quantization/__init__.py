"""Making weights of 8 and 4 bits. This package knows arrays and paths, and no `Decoder` or checkpoint."""
