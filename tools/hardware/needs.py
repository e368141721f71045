"""Fails unless this Python has what the checks import. It runs before anything is installed."""

import importlib.util
import sys

MODULES = ("cffi", "elftools", "llvmlite", "ml_dtypes", "msgpack", "numpy", "pytest")

if missing := [name for name in MODULES if importlib.util.find_spec(name) is None]:
    sys.exit(f"{sys.executable} lacks {', '.join(missing)}; using an environment of baregpu's own")
