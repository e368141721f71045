"""`make hardware`: everything that can be learned from a real GPU in five minutes, in one report."""
