"""Checked values from a config.json, or from a GGUF file's metadata."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from baregpu.core.errors import Error
from baregpu.models.source import read_json

MAX_SIZE = 1 << 24


class Settings:
    """A value that is absent or null has the default. Without a default, it is required."""

    def __init__(self, path: Path, values: Mapping[str, Any], spelling: Mapping[str, str] | None = None) -> None:
        """`spelling` gives the file's own name for a setting."""
        self.path = path
        self._values = values
        self._spelling = spelling or {}

    @classmethod
    def read(cls, path: Path) -> "Settings":
        return cls(path, read_json(path))

    def spelled(self, name: str) -> str:
        return self._spelling.get(name, name)

    def __contains__(self, name: str) -> bool:
        return self._values.get(self.spelled(name)) is not None

    def is_null(self, name: str) -> bool:
        return self._values.get(self.spelled(name), True) is None

    def error(self, cause: str) -> Error:
        return Error(f"{self.path}: {cause}")

    def get(self, name: str, default: Any, valid: Callable[[Any], bool], wanted: str) -> Any:
        if name not in self:
            if default is None:
                raise self.error(f"{self.spelled(name)} is missing")
            return default
        value = self._values[self.spelled(name)]
        if not valid(value):
            raise self.error(f"{self.spelled(name)} must be {wanted}, not {value!r:.80}")
        return value

    def size(self, name: str, default: int | None = None) -> int:
        return int(self.get(name, default, lambda n: type(n) is int and 0 < n <= MAX_SIZE, "an integer, 1 to 2^24"))

    def check_multiple(self, name: str, size: int, part_name: str, part: int) -> None:
        if size % part:
            raise self.error(f"{self.spelled(name)} ({size}) must be a multiple of {self.spelled(part_name)} ({part})")

    def number(self, name: str, default: float | None = None, least: float = 0, below: float = 1e30) -> float:
        wanted = f"a number from {least:g} to below {below:g}"
        return float(self.get(name, default, lambda x: type(x) in (int, float) and least <= x < below, wanted))

    def positive(self, name: str, default: float | None = None) -> float:
        return self.number(name, default, least=1e-30)

    def flag(self, name: str, default: bool) -> bool:
        return bool(self.get(name, default, lambda value: isinstance(value, bool), "true or false"))

    def text(self, name: str, default: str | None = None) -> str:
        return str(self.get(name, default, lambda value: isinstance(value, str), "text"))

    def choice(self, name: str, default: str | None, choices: Collection[str]) -> str:
        value = self.text(name, default)
        if value not in choices:
            raise self.error(f"{self.spelled(name)} {value!r:.80} is not supported, only {', '.join(choices)}")
        return value

    def section(self, name: str) -> "Settings":
        return Settings(self.path, self.get(name, {}, lambda value: isinstance(value, dict), "an object"))

    def items(self, name: str, kind: type, default: list[Any] | None = None) -> list[Any]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and all(type(item) is kind for item in value)

        found: list[Any] = self.get(name, default, valid, f"a list of {kind.__name__}")
        return found

    def tokens(self, name: str, default: int | None = None) -> tuple[int, ...]:
        """One token's number, or several. Here null means none."""
        value = self._values.get(self.spelled(name), default)
        found = value if isinstance(value, list) else [] if value is None else [value]
        self.get(name, found, lambda _: all(type(token) is int for token in found), "a token's number")
        return tuple(found)
