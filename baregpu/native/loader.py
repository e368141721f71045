"""Loads host object files into this process, and calls them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import cffi
import llvmlite.binding as binding

from baregpu.core.errors import CompileError
from baregpu.native import llvm

ffi = cffi.FFI()

_library_numbers = itertools.count()


class Library:
    """A loaded object. It stays for the life of the process: a native thread may be inside it at any time."""

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> None:
        """Undefined symbols come from `imports`, and then from the process (libc)."""
        builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        names = list(exports)
        for name in names:
            builder.export_symbol(name)
        with llvm.LOCK:
            try:
                tracker = builder.link(_jit(), f"library{next(_library_numbers)}")
            except RuntimeError as error:
                raise CompileError(f"cannot load the object file: {' '.join(str(error).split())}") from None
            self.addresses: dict[str, int] = {name: tracker[name] for name in names}
            tracker.detach()

    def function(self, name: str, arguments: int) -> Callable[..., int]:
        """`name` as a callable that releases the GIL. It takes `i64` or `ptr` arguments, and returns `i64`."""
        parameters = ", ".join(["uint64_t"] * arguments) or "void"
        function: Callable[..., int] = ffi.cast(f"int64_t(*)({parameters})", self.addresses[name])
        return function


def load_ir(
    ir: str, exports: Iterable[str], imports: Mapping[str, int] | None = None, effort: llvm.Effort = llvm.DEFAULT_EFFORT
) -> Library:
    """Compile for the host, through the disk cache, and load."""
    return Library(llvm.compile_cached(ir, llvm.host_target(), effort), exports, imports)


def address_of(data: Any) -> int:
    """Where a contiguous Python buffer lies. The caller keeps it alive."""
    return int(ffi.cast("uintptr_t", ffi.from_buffer(data)))


def view_of(address: int, size: int) -> memoryview:
    """Raw memory as bytes. The caller keeps it mapped."""
    return memoryview(ffi.buffer(ffi.cast("char *", address), size))


@functools.cache
def _jit() -> Any:
    llvm.target_machine(llvm.host_target(), llvm.DEFAULT_EFFORT.codegen)  # registers the host's back end
    jit = binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    jit._dispose = lambda: None  # tearing it down at exit would unmap code under running threads
    return jit
