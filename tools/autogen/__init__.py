"""The generator behind autogen_stubs.sh."""
