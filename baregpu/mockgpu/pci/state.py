"""A card's registers and latches, which outlive the process if it has a folder."""

import json
import os

from baregpu.core.errors import Error

COMPACT_BYTES = 256 << 10


class State:
    """Named integers, each zero until it is set.

    A real card finishes what a register write began, even if the writer is killed. So each access is one
    transaction: `commit` appends all of its changes to a log as one line, and a torn line never happened.
    """

    def __init__(self, folder: str | None) -> None:
        self.version = 0
        """Counts the changes, so that what is derived from them can be cached."""
        self._values: dict[str, int] = {}
        self._changes: dict[str, int] = {}
        self._path = os.path.join(folder, "registers") if folder else None
        self._fd = -1
        self._logged = 0
        if self._path:
            self._load(self._path)
            self._compact(self._path)

    def __getitem__(self, key: str) -> int:
        return self._values.get(key, 0)

    def __setitem__(self, key: str, value: int) -> None:
        if self._values.get(key, 0) != value:
            self._values[key] = self._changes[key] = int(value)
            self.version += 1

    def clear(self) -> None:
        for key in list(self._values):
            self[key] = 0

    def commit(self) -> None:
        if not self._changes:
            return
        changes, self._changes = self._changes, {}
        if self._path:
            self._append(changes)
            if self._logged > COMPACT_BYTES:
                self._compact(self._path)

    def close(self) -> None:
        """Later changes are forgotten."""
        self.commit()
        if self._path:
            self._path = None
            os.close(self._fd)

    def _append(self, values: dict[str, int]) -> None:
        line = json.dumps(values).encode() + b"\n"
        if os.write(self._fd, line) != len(line):
            raise Error(f"MOCKGPU_OPTIONS: cannot keep state in {self._path}: the disk is full")
        self._logged += len(line)

    def _load(self, path: str) -> None:
        try:
            with open(path, "rb") as log:
                for line in log.read(4 * COMPACT_BYTES).split(b"\n")[:-1]:
                    self._values.update({key: int(value) for key, value in json.loads(line).items()})
        except FileNotFoundError:
            pass
        except (OSError, ValueError, TypeError, AttributeError, RecursionError):
            raise Error(f"MOCKGPU_OPTIONS: {path} is no mock card's state; use an empty state folder") from None

    def _compact(self, path: str) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd = os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_CLOEXEC, 0o600)
        self._append({key: value for key, value in self._values.items() if value})
        os.replace(f"{path}.new", path)
        self._logged = 0
