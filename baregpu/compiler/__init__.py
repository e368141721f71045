"""Tensor graph -> tile IR -> SSA -> machine code. `pipeline` lists the steps in order."""
