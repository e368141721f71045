"""Turns PTX into a cubin with NVIDIA's nvJitLink, from the wheel that the extra `nv` installs."""

import functools
import importlib.metadata
from typing import Any

import cffi

from baregpu.core.errors import CompileError

DISTRIBUTION = "nvidia-nvjitlink"
LIBRARY_NAME = "libnvJitLink.so."
REMEDY = "pip install 'baregpu[nv]'"
INPUT_PTX = 2
MAX_LOG_CHARACTERS = 2000

_ffi = cffi.FFI()
_ffi.cdef("""
    int nvJitLinkCreate(void **link, uint32_t count, char **options);
    int nvJitLinkDestroy(void **link);
    int nvJitLinkAddData(void *link, int kind, const char *data, size_t size, const char *name);
    int nvJitLinkComplete(void *link);
    int nvJitLinkGetLinkedCubinSize(void *link, size_t *size);
    int nvJitLinkGetLinkedCubin(void *link, char *cubin);
    int nvJitLinkGetErrorLogSize(void *link, size_t *size);
    int nvJitLinkGetErrorLog(void *link, char *log);
""")


@functools.cache
def version() -> str:
    """For cache keys. It comes from the wheel's metadata, so a cached kernel never loads the library."""
    return _wheel().version


def link(ptx: str, chip: str) -> bytes:
    """The cubin keeps its PTX as line information, for profilers and debuggers; its machine code is no different."""
    library, handle = _library(), _ffi.new("void **")

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(library, f"nvJitLink{name}")(*arguments):
            log = _error_log(library, handle[0]) if handle[0] else ""
            raise CompileError(f"nvJitLink{name} failed for {chip} with status {status}: {log or 'it left no log'}")

    # Without -no-cache, nvJitLink looks for libcuda, to share that library's cache.
    options = [_ffi.new("char[]", option.encode()) for option in (f"-arch={chip}", "-lineinfo", "-no-cache")]
    text, size = ptx.encode(), _ffi.new("size_t *")
    try:
        call("Create", handle, len(options), options)
        call("AddData", handle[0], INPUT_PTX, text, len(text) + 1, b"kernel.ptx")
        call("Complete", handle[0])
        call("GetLinkedCubinSize", handle[0], size)
        cubin = _ffi.new("char[]", size[0])
        call("GetLinkedCubin", handle[0], cubin)
        return bytes(_ffi.buffer(cubin))
    finally:
        if handle[0]:
            library.nvJitLinkDestroy(handle)


def _error_log(library: Any, handle: Any) -> str:
    size = _ffi.new("size_t *")
    library.nvJitLinkGetErrorLogSize(handle, size)
    log = _ffi.new("char[]", size[0] + 1)
    library.nvJitLinkGetErrorLog(handle, log)
    return " ".join(bytes(_ffi.buffer(log)).rstrip(b"\0").decode(errors="replace").split())[:MAX_LOG_CHARACTERS]


def _wheel() -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution(DISTRIBUTION)
    except importlib.metadata.PackageNotFoundError:
        raise CompileError(f"kernels for NVIDIA GPUs need nvJitLink, which is not installed: {REMEDY}") from None


@functools.cache
def _library() -> Any:
    wheel = _wheel()
    repair = f"pip install --force-reinstall {wheel.name}=={wheel.version}"
    path = next((file for file in wheel.files or () if file.name.startswith(LIBRARY_NAME)), None)
    if path is None:
        raise CompileError(f"{wheel.name} is installed without its library: {repair}")
    try:
        return _ffi.dlopen(str(path.locate()))
    except OSError as error:
        raise CompileError(f"nvJitLink does not load ({error}): {repair}") from None
