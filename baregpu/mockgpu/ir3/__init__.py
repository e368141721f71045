"""The Adreno front end of the mock's execution engine: ir3, as the Adreno 630 runs it."""
