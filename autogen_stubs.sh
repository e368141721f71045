#!/bin/sh
# Regenerates baregpu/autogen/TARGET.py from Debian's headers; see docs/autogen.md.
# usage: ./autogen_stubs.sh [--check] TARGET...
set -eu
cd "$(dirname "$0")"

if [ -z "${PYTHON:-}" ]; then
    PYTHON=python3
    [ -x .venv/bin/python ] && PYTHON=.venv/bin/python
fi
if ! "$PYTHON" -W ignore -c 'import ctypeslib' 2>/dev/null; then
    echo "autogen_stubs.sh needs ctypeslib2 and libclang:" \
        "apt install clang-19 libclang1-19 && $PYTHON -m pip install -e '.[autogen]'" >&2
    exit 1
fi
exec "$PYTHON" -m tools.autogen "$@"
