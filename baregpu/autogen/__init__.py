"""Bindings and register tables that autogen_stubs.sh generates; see docs/autogen.md.

Import the modules one by one: this package loads none of them.
"""
