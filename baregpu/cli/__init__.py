"""The `baregpu` command."""
