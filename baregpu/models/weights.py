"""Moving weights from their files to a device, a few rows at a time. Only the part that it needs is read."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from baregpu.core.dtypes import DType, as_dtype, bfloat16, float16, float32, float64
from baregpu.core.errors import Error
from baregpu.core.units import KIB
from baregpu.models.quantised import BLOCK_FORMATS, Matrix
from baregpu.models.source import ModelSource, one_line, read_json
from baregpu.tensor.creation import astype
from baregpu.tensor.manipulation import concat, reshape
from baregpu.tensor.tensor import Array, Tensor
from baregpu.tensor.upload import Card, Pool, Upload

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FLOAT_TYPES = {"F16": float16, "BF16": bfloat16, "F32": float32, "F64": float64}
CHUNK_BYTES = 512 * KIB
DIRECT_PIECES = 512
"""A piece that needs no conversion may be this fraction of the model, so that staging stays small beside it."""
HEADER_LENGTH_BYTES = 8

Shape = tuple[int, ...]


class Entry(NamedTuple):
    path: Path
    offset: int
    nbytes: int
    type: str
    shape: Shape


class Part(NamedTuple):
    """Of a matrix, or of a vector as one column. None stands for all."""

    rows: Sequence[range] | None = None
    """Joined in this order."""
    columns: range | None = None


WHOLE = Part()


class _Selection(NamedTuple):
    """A part as bytes of its file."""

    entry: Entry
    rows: Sequence[range]
    row_bytes: int
    columns: range
    """In bytes."""
    shape: Shape

    @classmethod
    def of(cls, entry: Entry, part: Part) -> "_Selection":
        height, width = math.prod(entry.shape[:1]), math.prod(entry.shape[1:])
        row_bytes = entry.nbytes // max(height, 1)
        rows = [range(height)] if part.rows is None else part.rows
        columns = range(width) if part.columns is None else part.columns
        start, stop = (bound * row_bytes // max(width, 1) for bound in (columns.start, columns.stop))
        shape = entry.shape if part == WHOLE else (sum(map(len, rows)), len(columns))[: len(entry.shape)]
        return cls(entry, rows, row_bytes, range(start, stop), shape)

    def offset(self, row: int) -> int:
        return self.entry.offset + row * self.row_bytes + self.columns.start

    def read(self, rows: range) -> Array:
        """They are read and not mapped, or they would stay in this process."""
        data = np.empty((len(rows), len(self.columns)), np.uint8)
        with self.entry.path.open("rb", buffering=0) as file:
            pieces = data.reshape(1, -1) if len(self.columns) == self.row_bytes else data
            for row, piece in zip(rows, pieces, strict=False):
                view, offset = piece.data, self.offset(row)
                while view:
                    if not (count := os.preadv(file.fileno(), [view], offset)):
                        raise _too_short(self.entry.path, offset + len(view))
                    view, offset = view[count:], offset + count
        return data

    def copy_to(self, upload: Upload, piece_bytes: int) -> None:
        """Whole rows, as they are."""
        for rows in self.rows:
            start, end = self.offset(rows.start), self.offset(rows.stop)
            if self.entry.path.stat().st_size < end:
                raise _too_short(self.entry.path, end)
            for offset in range(start, end, piece_bytes):
                upload.append_file(self.entry.path, offset, min(piece_bytes, end - offset))


def _too_short(path: Path, end: int) -> Error:
    return damaged(path, f"it ends before byte {end}")


def damaged(path: Path, cause: str) -> Error:
    return Error(f"{path} is damaged or truncated ({cause}); download it again")


class Weights:
    """Tensors by their names in transformers. This class reads safetensors: one file, or several with an index."""

    is_gguf = False

    def __init__(self, source: ModelSource, entries: Mapping[str, Entry] | None = None) -> None:
        self.on_read: Callable[[], object] = lambda: None
        self._model = source.name
        if entries is None:
            entries = {name: entry for path in _weight_files(source) for name, entry in _entries(path).items()}
        self._entries = entries
        self._used: set[str] = set()
        self._pool = Pool()
        total = sum(entry.nbytes for entry in entries.values())
        self._piece_bytes = max(total // DIRECT_PIECES // CHUNK_BYTES, 1) * CHUNK_BYTES

    def stored_name(self, name: str) -> str:
        return name

    def row_order(self, name: str) -> Array | None:
        """If the file has its rows in another order: where each row of a run lies in that run."""
        return None

    def check_used(self) -> None:
        """After loading. Safetensors files often hold tensors that nothing reads, such as GPT-2's masks."""

    def __contains__(self, name: str) -> bool:
        return self.stored_name(name) in self._entries

    def block_size(self, name: str) -> int:
        """A row can be cut only at multiples of this."""
        entry = self._entries.get(self.stored_name(name))
        return BLOCK_FORMATS[entry.type].weights if entry and entry.type in BLOCK_FORMATS else 1

    def read(self, name: str, shape: Shape, part: Part = WHOLE) -> Array:
        """On the host, in the file's dtype."""
        selection = _Selection.of(self._entry(name, shape, FLOAT_TYPES), part)
        pieces = [selection.read(rows).reshape(-1) for rows in selection.rows]
        self.on_read()
        data = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return data.view(FLOAT_TYPES[selection.entry.type].numpy).reshape(selection.shape)

    def load(self, name: str, shape: Shape, dtype: DType, device: Card, part: Part = WHOLE) -> Tensor:
        entry = self._entry(name, shape, FLOAT_TYPES | BLOCK_FORMATS)
        if entry.type in BLOCK_FORMATS:
            values = astype(reshape(self.matrix(name, shape, dtype, device).values(), shape), dtype)
            return values if part.rows is None else concat([values[rows.start : rows.stop] for rows in part.rows])
        selection, stored = _Selection.of(entry, part), FLOAT_TYPES[entry.type]
        upload = Upload(selection.shape, dtype, device, self._pool)
        if stored is dtype and len(selection.columns) == selection.row_bytes and self.row_order(name) is None:
            selection.copy_to(upload, self._piece_bytes)
        else:
            for rows in self._chunks(name, selection):
                upload.append(rows.view(stored.numpy))
        self.on_read()
        return upload.finish()

    def matrix(self, name: str, shape: Shape, dtype: DType, device: Card, part: Part = WHOLE) -> Matrix:
        """Floats are converted to `dtype`, and blocks stay as they are."""
        entry = self._entry(name, shape, FLOAT_TYPES | BLOCK_FORMATS)
        if entry.type in FLOAT_TYPES:
            return Matrix.of_floats(self.load(name, shape, dtype, device, part))
        blocks = BLOCK_FORMATS[entry.type]
        selection = _Selection.of(entry._replace(shape=(math.prod(shape[:-1]), shape[-1])), part)
        uploads: dict[str, Upload] = {}
        for rows in self._chunks(name, selection):
            for field, values in blocks.split(rows).items():
                if field not in uploads:
                    size = selection.shape[0], values.shape[1]
                    uploads[field] = Upload(size, as_dtype(values.dtype), device, self._pool)
                uploads[field].append(values)
        self.on_read()
        return Matrix({field: upload.finish() for field, upload in uploads.items()}, blocks.decode)

    def _entry(self, name: str, shape: Shape, types: Mapping[str, object]) -> Entry:
        name, settings = self.stored_name(name), "metadata" if self.is_gguf else "config.json"
        if name not in self._entries:
            raise Error(f"the weights of {self._model!r} lack {name!r}, which its {settings} calls for")
        entry = self._entries[name]
        if entry.type not in types:
            raise Error(f"{entry.path}: {name!r} is {entry.type}, but must be one of {', '.join(FLOAT_TYPES)}")
        if entry.shape != shape:
            raise Error(f"{entry.path}: {name!r} has shape {entry.shape}, but {settings} implies {shape}")
        self._used.add(name)
        return entry

    def _chunks(self, name: str, selection: _Selection) -> Iterator[Array]:
        """Rows of bytes."""
        order, width = self.row_order(name), len(selection.columns)
        run = 1 if order is None else len(order)
        step = max(CHUNK_BYTES // (run * max(width, 1)), 1) * run
        for rows in selection.rows if width else ():
            for start in range(0, len(rows), step):
                data = selection.read(rows[start : start + step])
                yield data if order is None else data.reshape(-1, run, width)[:, order].reshape(data.shape)


def _entries(path: Path) -> dict[str, Entry]:
    """The library checks the header against the file, but does not tell where each tensor lies."""
    try:
        with safe_open(path, framework="numpy") as checked, path.open("rb") as file:
            names = checked.keys()
            header = json.loads(file.read(int.from_bytes(file.read(HEADER_LENGTH_BYTES), "little")))
            start = file.tell()
    except (SafetensorError, OSError, ValueError) as error:
        raise damaged(path, one_line(error)) from None
    entries = {}
    for name in names:
        first, end = header[name]["data_offsets"]
        entries[name] = Entry(path, start + first, end - first, header[name]["dtype"], tuple(header[name]["shape"]))
    return entries


def _weight_files(source: ModelSource) -> list[Path]:
    if single := source.find(SINGLE_FILE):
        return [single]
    index = source.find(INDEX_FILE)
    if index is None:
        raise Error(
            f"the model {source.name!r} has no {SINGLE_FILE} or {INDEX_FILE}; convert its weights to safetensors"
        )
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(f, str) and Path(f).name == f for f in files.values()):
        raise Error(f"{index} needs a weight_map from tensors' names to files in the same folder")
    return [source.require(file) for file in dict.fromkeys(files.values())]
