"""Level 3: structured SSA, and its printing as LLVM IR."""
