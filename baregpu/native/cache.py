"""A disk cache of compiled code that several processes can share.

An entry is named by the hash of its key and starts with the hash of its content, so a damaged entry
is a miss. The cache is only ever a shortcut: a full disk or a read-only folder costs time and nothing else.
"""

import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

from baregpu.core import settings

DIGEST_BYTES = hashlib.sha256().digest_size


def cached(kind: str, key: str | bytes, build: Callable[[], bytes]) -> bytes:
    """The stored result for `key`, or `build()`'s. The key must cover all that the result depends on."""
    path = _path(kind, key)
    content = _read(path)
    if content is None:
        content = build()
        _write(path, content)
    return content


def stored(kind: str, key: str | bytes) -> bytes | None:
    """What `cached` would give without building."""
    return _read(_path(kind, key))


@functools.cache
def source_digest(*packages: str) -> str:
    """A hash of the named subpackages or files, for keys: a changed generator never meets its old output."""
    root = Path(__file__).parent.parent
    digest = hashlib.sha256()
    for package in packages:
        for path in [root / package, *sorted((root / package).rglob("*"))]:
            if path.suffix in (".py", ".ll"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


def _path(kind: str, key: str | bytes) -> Path:
    return settings.cache_folder() / kind / hashlib.sha256(key.encode() if isinstance(key, str) else key).hexdigest()


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    content = entry[DIGEST_BYTES:]
    return content if entry[:DIGEST_BYTES] == _checksum(path, content) else None


def _write(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        replace_file(path, _checksum(path, content) + content)


def replace_file(path: Path, content: bytes) -> None:
    """Write a file in a folder of the cache, so that no other process sees a part of it."""
    partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
    try:
        # Entries are code that we will run, so other users get no way in.
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
