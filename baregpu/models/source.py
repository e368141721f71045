"""Finding a model's files: in a folder, or on the Hugging Face hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from baregpu.core.errors import Error
from baregpu.core.units import MIB

MAX_JSON_BYTES = 64 * MIB
LFS_POINTER = b"version https://git-lfs"
_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def one_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


class ModelSource:
    """Files from the hub are downloaded when first asked for; after that no network is needed."""

    def __init__(self, name: str) -> None:
        self.name = name
        path = Path(os.path.expanduser(name))
        self.folder = path if name and os.path.isdir(path) else None
        if self.folder is None and os.path.exists(path) and name:
            raise Error(f"{name!r} is a file; pass the folder that holds config.json and the weights")
        if self.folder is None and not _HUB_ID.fullmatch(name):
            raise Error(
                f"there is no folder {name!r}; pass a model's folder, or a hub id such as openai-community/gpt2"
            )

    def find(self, file: str) -> Path | None:
        """None if the model has no such file."""
        path = self._download(file) if self.folder is None else self.folder / file
        if path is None or not path.is_file():
            return None
        with path.open("rb") as stream:
            if stream.read(len(LFS_POINTER)) == LFS_POINTER:
                raise Error(f"{path} is a Git LFS pointer and not the file itself; run `git lfs pull` in its folder")
        return path

    def require(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            raise Error(f"the model {self.name!r} has no {file}")
        return path

    def _download(self, file: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub import errors

        try:
            cached = hub.try_to_load_from_cache(self.name, file)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
            return Path(hub.hf_hub_download(self.name, file))
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                return None
            cause = one_line(error.__cause__ or error)
            raise Error(
                f"{self.name!r} is no folder, and its {file} cannot be downloaded ({cause}); "
                "check the name and the network"
            ) from None


def read_text(path: Path) -> str:
    """Whichever Unicode encoding an editor saved it in."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise Error(f"{path} is larger than the limit of {MAX_JSON_BYTES // MIB} MiB")
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not Unicode text ({error.reason} at byte {error.start}); save it as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid JSON: {one_line(error)}") from None
    if not isinstance(content, dict):
        raise Error(f"{path} must hold a JSON object")
    return content
