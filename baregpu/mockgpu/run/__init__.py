"""`baregpu mock run`: shows a mock machine to other programs. docs/mock-run.md has the design."""
