"""Reverse-mode differentiation of the tensor graph."""
