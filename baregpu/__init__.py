"""GPU compute from Python with no vendor runtime."""
