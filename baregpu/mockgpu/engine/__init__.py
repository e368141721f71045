"""The translating core that the front ends of all instruction sets share (docs/engine.md)."""
