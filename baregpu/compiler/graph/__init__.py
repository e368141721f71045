"""Level 1: the tensor graph, its fusion into kernels, and the memory plan."""
