"""Machine code for everyone who generates it: LLVM, object loading, threads and the disk cache."""
