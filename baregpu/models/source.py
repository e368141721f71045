"""Finding a model's files: in a folder, in one GGUF file, or on the Hugging Face hub."""

import json
import os
import re
from http import HTTPStatus
from pathlib import Path
from typing import Any

from baregpu.core.errors import Error
from baregpu.core.units import MIB

MAX_JSON_BYTES = 64 * MIB
LFS_POINTER = b"version https://git-lfs"
GGUF_MAGIC = b"GGUF"
_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_HUB_GGUF = re.compile(
    r"(?P<repository>\w[\w.-]{0,95}/\w[\w.-]{0,95})/(?P<file>(\w[\w.+-]*/)*\w[\w.+-]*\.gguf)", re.ASCII
)


def one_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


class ModelSource:
    """Files from the hub are downloaded when first asked for; after that no network is needed."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = self._repository = name = os.fspath(name)
        path = Path(os.path.expanduser(name))
        self.folder = path if name and os.path.isdir(path) else None
        self._exists = False
        self.gguf: str | None = None
        """The GGUF file that is the whole model, if it is one."""
        if self.folder is not None:
            self.gguf = _lone_gguf(path)
        elif name and os.path.exists(path):
            self.folder, self.gguf = path.parent, path.name
            if path.suffix.lower() != ".gguf" and not _starts_with(self.require(path.name), GGUF_MAGIC):
                raise Error(f"{name!r} is a file, but not GGUF; pass the folder that holds config.json and the weights")
        elif match := _HUB_GGUF.fullmatch(name):
            self._repository, self.gguf = match["repository"], match["file"]
        elif path.suffix.lower() == ".gguf":
            raise Error(f"there is no file {name!r}; pass a GGUF file's path, or OWNER/REPOSITORY/FILE.gguf on the hub")
        elif not _HUB_ID.fullmatch(name):
            raise Error(
                f"there is no folder {name!r}; pass a model's folder, or a hub id such as openai-community/gpt2"
            )

    def find(self, file: str, optional: bool = False) -> Path | None:
        """None if the model has no such file or, for an `optional` one, if the hub is out of reach."""
        path = self._download(file, optional) if self.folder is None else self.folder / file
        if path is None or not path.is_file():
            return None
        if _starts_with(path, LFS_POINTER):
            raise Error(f"{path} is a Git LFS pointer and not the file itself; run `git lfs pull` in its folder")
        self._exists = True
        return path

    def require(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            raise Error(f"the model {self.name!r} has no {file}")
        return path

    def _download(self, file: str, optional: bool) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub import errors

        try:
            cached = hub.try_to_load_from_cache(self._repository, file)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
            return Path(hub.hf_hub_download(self._repository, file))
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            unreachable = isinstance(error, errors.LocalEntryNotFoundError)
            # A mirror's 404 does not say whether the model or the file is missing.
            status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
            if self._exists and status == HTTPStatus.NOT_FOUND:
                return None
            if optional if unreachable else isinstance(error, errors.EntryNotFoundError):
                return None
            problem = "is no file here, and" if self.gguf else f"is no folder, and its {file}"
            raise Error(
                f"{self.name!r} {problem} cannot be downloaded ({one_line(error.__cause__ or error)}); "
                "check the name and the network"
            ) from None


def _starts_with(path: Path, start: bytes) -> bool:
    with path.open("rb") as stream:
        return stream.read(len(start)) == start


def _lone_gguf(folder: Path) -> str | None:
    files = [] if (folder / "config.json").exists() else sorted(path.name for path in folder.glob("*.gguf"))
    if len(files) > 1:
        raise Error(f"{folder} has no config.json, and several GGUF files; pass one, such as {folder / files[0]}")
    return files[0] if files else None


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
