"""Pretrained models, and generating text with them. Needs the `models` extra."""
