"""Reading weights from one safetensors file, or from several with an index."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from baregpu.core.dtypes import bfloat16, float16, float32, float64
from baregpu.core.errors import Error
from baregpu.models.source import ModelSource, one_line, read_json
from baregpu.tensor.tensor import Array

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FLOAT_TYPES = {"F16": float16, "BF16": bfloat16, "F32": float32, "F64": float64}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise Error(f"{path} is damaged or truncated ({one_line(error)}); download it again") from None


class Weights:
    def __init__(self, source: ModelSource) -> None:
        self.on_read: Callable[[], object] = lambda: None
        self._model = source.name
        self._files: dict[str, Path] = {}
        for path in _weight_files(source):
            with _opened(path) as file:
                self._files |= dict.fromkeys(file.keys(), path)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: tuple[int, ...]) -> Array:
        if name not in self._files:
            raise Error(f"the weights of {self._model!r} lack {name!r}, which its config.json calls for")
        path = self._files[name]
        # Opened anew for each tensor, or every page that was read would stay in this process until the end.
        with _opened(path) as file:
            header = file.get_slice(name)
            if header.get_dtype() not in FLOAT_TYPES:
                raise Error(f"{path}: {name!r} is {header.get_dtype()}, but must be one of {', '.join(FLOAT_TYPES)}")
            if tuple(header.get_shape()) != shape:
                raise Error(f"{path}: {name!r} has shape {tuple(header.get_shape())}, but config.json implies {shape}")
            dtype = FLOAT_TYPES[header.get_dtype()].numpy
            array: Array = file.get_tensor(name).view(dtype)
        self.on_read()
        return array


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
