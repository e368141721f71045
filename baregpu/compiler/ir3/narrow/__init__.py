"""The first pass of the Adreno back end: from SSA to narrow SSA, which `codes.py` defines."""
