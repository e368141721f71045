"""Runs somebody else's emulator in a process of its own, on the GPU's memory."""
