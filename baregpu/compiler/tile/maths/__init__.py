"""Elementwise functions, written in tile IR. Each step rounds as IEEE 754 says, so every device gives the same bits."""
