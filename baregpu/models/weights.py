"""Moving weights from their files to a device, a few rows at a time."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from baregpu.core.dtypes import DType, as_dtype, bfloat16, float16, float32, float64
from baregpu.core.errors import Error
from baregpu.core.units import KIB
from baregpu.models.quantised import BLOCK_FORMATS, Matrix
from baregpu.models.source import ModelSource, one_line, read_json
from baregpu.tensor.creation import DeviceLike, astype
from baregpu.tensor.manipulation import reshape
from baregpu.tensor.tensor import Array, Tensor
from baregpu.tensor.upload import Pool, Upload

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FLOAT_TYPES = {"F16": float16, "BF16": bfloat16, "F32": float32, "F64": float64}
CHUNK_BYTES = 512 * KIB
HEADER_LENGTH_BYTES = 8

Shape = tuple[int, ...]


class Entry(NamedTuple):
    path: Path
    offset: int
    nbytes: int
    type: str
    shape: Shape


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

    def stored_name(self, name: str) -> str:
        return name

    def row_order(self, name: str) -> Array | None:
        """If the file has its rows in another order: where each row of a run lies in that run."""
        return None

    def check_used(self) -> None:
        """After loading. Safetensors files often hold tensors that nothing reads, such as GPT-2's masks."""

    def __contains__(self, name: str) -> bool:
        return self.stored_name(name) in self._entries

    def read(self, name: str, shape: Shape) -> Array:
        """On the host, in the file's dtype."""
        entry = self._entry(name, shape, FLOAT_TYPES)
        array = np.empty(shape, FLOAT_TYPES[entry.type].numpy)
        _read_into(array.reshape(-1).view(np.uint8), entry.path, entry.offset)
        self.on_read()
        return array

    def load(self, name: str, shape: Shape, dtype: DType, device: DeviceLike) -> Tensor:
        entry = self._entry(name, shape, FLOAT_TYPES | BLOCK_FORMATS)
        if entry.type in BLOCK_FORMATS:
            return astype(reshape(self.matrix(name, shape, dtype, device).values(), shape), dtype)
        upload, ordered = Upload(shape, dtype, device, self._pool), self.row_order(name) is not None
        for rows in self._chunks(name, entry, shape[0] if ordered else math.prod(shape)):
            upload.append(rows.view(FLOAT_TYPES[entry.type].numpy))
        return upload.finish()

    def matrix(self, name: str, shape: Shape, dtype: DType, device: DeviceLike) -> Matrix:
        """Floats are converted to `dtype`, and blocks stay as they are."""
        entry = self._entry(name, shape, FLOAT_TYPES | BLOCK_FORMATS)
        if entry.type in FLOAT_TYPES:
            return Matrix.of_floats(self.load(name, shape, dtype, device))
        blocks, count = BLOCK_FORMATS[entry.type], math.prod(shape[:-1])
        uploads: dict[str, Upload] = {}
        for rows in self._chunks(name, entry, count):
            for field, part in blocks.split(rows).items():
                if field not in uploads:
                    uploads[field] = Upload((count, part.shape[1]), as_dtype(part.dtype), device, self._pool)
                uploads[field].append(part)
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

    def _chunks(self, name: str, entry: Entry, count: int) -> Iterator[Array]:
        """The tensor's bytes as `count` rows. They are read and not mapped, or they would stay in this process."""
        order = self.row_order(name)
        run, row_bytes = 1 if order is None else len(order), max(entry.nbytes // max(count, 1), 1)
        step = max(CHUNK_BYTES // (run * row_bytes), 1) * run
        for start in range(0, count, step):
            rows = np.empty((min(step, count - start), row_bytes), np.uint8)
            _read_into(rows.reshape(-1), entry.path, entry.offset + start * row_bytes)
            yield rows if order is None else rows.reshape(-1, run, row_bytes)[:, order].reshape(rows.shape)
        self.on_read()


def _read_into(target: Array, path: Path, offset: int) -> None:
    with path.open("rb", buffering=0) as file:
        done = 0
        while done < len(target):
            count = os.preadv(file.fileno(), [target[done:].data], offset + done)
            if not count:
                raise damaged(path, f"it ends before byte {offset + len(target)}")
            done += count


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
