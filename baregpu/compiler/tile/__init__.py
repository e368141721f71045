"""Level 2: the tile IR, schedules, and the templates that turn a fused kernel into loops."""
