"""Qualcomm's kernel driver for Adreno, as Linux 4.9 for the Snapdragon 845 has it (docs/mock-kgsl.md)."""
