"""The header of a GGUF file (ggml's docs/gguf.md).

The gguf package's own reader makes NumPy arrays for every token, which takes seconds and more memory than
a small model, and it believes any count. So only its tables are used.
"""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from baregpu.core.errors import Error
from baregpu.core.units import MIB, ceil_div
from baregpu.models.quantised import BLOCK_FORMATS
from baregpu.models.source import GGUF_MAGIC
from baregpu.models.weights import Entry, damaged

VERSIONS = (2, 3)
TYPES = ("F32", "F16", "BF16", *BLOCK_FORMATS)
MAX_HEADER_BYTES = 128 * MIB
MAX_NAMES = 1 << 16
"""Of keys, and of tensors."""
MAX_ITEMS = 1 << 22
"""In all arrays together."""
MAX_AXES = 4

_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The metadata, and where each tensor lies."""
    with path.open("rb") as file:
        return _Reader(path, file).header()


class _Reader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.file, self.size = path, file, path.stat().st_size
        self.position = 0
        self.items = 0

    def header(self) -> tuple[dict[str, Any], dict[str, Entry]]:
        if self.take(len(GGUF_MAGIC)) != GGUF_MAGIC:
            raise Error(f"{self.path} is not a GGUF file: it does not start with {GGUF_MAGIC.decode()!r}")
        if (version := self.number("I")) not in VERSIONS:
            found = "big-endian GGUF" if version >> 24 in VERSIONS else f"GGUF version {version}"
            raise Error(f"{self.path}: {found} is not supported, only little-endian files of version 2 or 3")
        tensor_count, key_count = self.count("Q", MAX_NAMES, "tensors"), self.count("Q", MAX_NAMES, "keys")
        metadata = {self.text(): self.value(self.number("I")) for _ in range(key_count)}
        entries = dict(self.tensor() for _ in range(tensor_count))
        if (len(metadata), len(entries)) != (key_count, tensor_count):
            raise damaged(self.path, "a name occurs twice")
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise damaged(self.path, f"general.alignment is {alignment!r:.40}")
        start = end = ceil_div(self.position, alignment) * alignment
        for name, entry in sorted(entries.items(), key=lambda pair: pair[1].offset):
            entries[name] = entry = entry._replace(offset=start + entry.offset)
            if entry.offset < end:
                raise damaged(self.path, f"{name!r:.80} overlaps another tensor")
            if (end := entry.offset + entry.nbytes) > self.size:
                raise damaged(self.path, f"{name!r:.80} ends at byte {end}, and the file at {self.size}")
        return metadata, entries

    def tensor(self) -> tuple[str, Entry]:
        name = self.text()
        shape = tuple(reversed(self.numbers("Q", self.count("I", MAX_AXES, "axes"))))
        code, offset = self.number("I"), self.number("Q")
        kind = GGMLQuantizationType(code) if code in GGML_QUANT_SIZES else None
        if kind is None or kind.name not in TYPES:
            raise Error(
                f"{self.path}: {name!r:.80} has the type {code if kind is None else kind.name}, "
                f"which is not supported; use a file with only {', '.join(TYPES)}"
            )
        weights, nbytes = GGML_QUANT_SIZES[kind]
        if math.prod(shape[-1:]) % weights:
            raise damaged(self.path, f"the rows of {name!r:.80} are not whole blocks of {kind.name}")
        return name, Entry(self.path, offset, math.prod(shape) // weights * nbytes, kind.name, shape)

    def value(self, kind: int) -> Any:
        if kind != GGUFValueType.ARRAY:
            return self.values(kind, 1)[0]
        kind, count = self.number("I"), self.count("Q", MAX_ITEMS - self.items, "more items")
        self.items += count
        return self.values(kind, count)

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        if kind not in _CODES:
            raise damaged(self.path, "it nests arrays" if kind == GGUFValueType.ARRAY else f"a value has type {kind}")
        return self.numbers(_CODES[GGUFValueType(kind)], count)

    def count(self, code: str, most: int, what: str) -> int:
        if (count := self.number(code)) > most:
            raise damaged(self.path, f"it claims {count} {what}, and the limit is {most}")
        return count

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def number(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def numbers(self, code: str, count: int) -> list[Any]:
        layout = f"<{count}{code}"
        return list(struct.unpack(layout, self.take(struct.calcsize(layout))))

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > self.size:
            raise damaged(self.path, f"its header runs to byte {self.position}, and the file ends at {self.size}")
        if self.position > MAX_HEADER_BYTES:
            raise damaged(self.path, f"its header is larger than the limit of {MAX_HEADER_BYTES // MIB} MiB")
        return self.file.read(count)
