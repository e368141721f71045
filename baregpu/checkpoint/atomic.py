"""Replacing a file so that a crash or a full disk leaves the old one whole."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from baregpu.core.errors import Error

KEPT_NAME_LENGTH = 40
"""Of the target's name in the temporary's, which must not become too long."""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    target = path.resolve()  # a symbolic link stays one
    if target.exists() and not target.is_file():
        raise Error(f"cannot save to {path}, which is not a regular file")
    temporary = target.with_name(f".{target.name[:KEPT_NAME_LENGTH]}.{secrets.token_hex(4)}.partial")
    try:
        with temporary.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    # The new name is safe only once the folder is on the disk too. Some file systems cannot do that.
    with contextlib.suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
