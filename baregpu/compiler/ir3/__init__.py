"""Our own back end for Adreno, for which LLVM has no target (docs/ir3-compiler.md)."""
