"""Loads the sanitizer's generated code."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from baregpu.mockgpu.engine.handlers import load_generated
from baregpu.mockgpu.sanitizer.cells import cells_ir
from baregpu.mockgpu.sanitizer.clocks import clocks_ir
from baregpu.mockgpu.sanitizer.conflicts import conflicts_ir
from baregpu.mockgpu.sanitizer.lanes import lanes_ir
from baregpu.mockgpu.sanitizer.tidy import tidy_ir
from baregpu.mockgpu.sanitizer.unwritten import unwritten_ir
from baregpu.native import llvm

EFFORT = llvm.Effort(passes=2, codegen=2)
_ARGUMENTS = {
    "enter_buffer": 5,
    "read_global": 6,
    "write_global": 6,
    "scan_global": 4,
    "tidy": 1,
    "forget": 3,
    "forget_shared": 1,
}


class Native(NamedTuple):
    """The addresses of the two hooks, and the functions that take a Watcher's address first."""

    on_access: int
    on_event: int
    enter_buffer: Callable[..., int]
    read_global: Callable[..., int]
    write_global: Callable[..., int]
    scan_global: Callable[..., int]
    tidy: Callable[..., int]
    forget: Callable[..., int]
    forget_shared: Callable[..., int]


def sanitizer_ir() -> str:
    return cells_ir() + conflicts_ir() + unwritten_ir() + clocks_ir() + lanes_ir() + tidy_ir()


@functools.cache
def native() -> Native:
    library = load_generated("mockgpu/sanitizer", "checks", Native._fields, sanitizer_ir, EFFORT)
    functions = {name: library.function(name, count) for name, count in _ARGUMENTS.items()}
    return Native(library.addresses["on_access"], library.addresses["on_event"], **functions)
