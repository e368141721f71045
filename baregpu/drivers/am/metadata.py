"""What a code object says about one kernel: its metadata note and its descriptor."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgpack

from baregpu.autogen.amdhsa import kernel_descriptor_t
from baregpu.core.errors import CompileError
from baregpu.core.image import ArgKind, ArgSlot, Signature
from baregpu.core.units import KIB, align_up
from baregpu.drivers.am.code_object import CODE_ALIGNMENT, CodeObject, damaged

MAX_ARGUMENT_BYTES = 64 * KIB
NAMES_LISTED = 8
POINTER_BYTES = 8
DYNAMIC_SHARED_POINTER = "dynamic_shared_pointer"
SHARED_POINTER_ALIGNMENT = 16


@dataclass(frozen=True)
class KernelMetadata:
    signature: Signature
    descriptor: kernel_descriptor_t
    descriptor_offset: int
    entry_offset: int
    argument_bytes: int
    argument_alignment: int
    hidden: Mapping[str, tuple[int, int]]
    """Offset and size of each argument that the driver supplies, by its `.value_kind`."""


def read_kernel(code: CodeObject, name: str) -> KernelMetadata:
    try:
        notes = [msgpack.unpackb(note) for note in code.metadata_notes]
        kernels = {entry[".name"]: entry for note in notes for entry in note["amdhsa.kernels"]}
        if name not in kernels:
            names = ", ".join(repr(known)[:80] for known in list(kernels)[:NAMES_LISTED])
            others = f"only {names}{', ...' if len(kernels) > NAMES_LISTED else ''}" if kernels else "nor any other"
            raise CompileError(f"the code object has no kernel {name[:80]!r}, {others}")
        return _read_entry(code, name, kernels[name])
    except (KeyError, TypeError, ValueError, AttributeError, msgpack.UnpackException) as error:
        raise damaged(f"its metadata has {type(error).__name__} {error}") from None


def _read_entry(code: CodeObject, name: str, entry: Mapping[str, Any]) -> KernelMetadata:
    descriptor_offset = code.symbols[entry[".symbol"]]
    raw = code.memory[descriptor_offset : descriptor_offset + ctypes.sizeof(kernel_descriptor_t)]
    descriptor = kernel_descriptor_t.from_buffer_copy(raw)
    entry_offset = descriptor_offset + descriptor.kernel_code_entry_byte_offset
    if entry_offset % CODE_ALIGNMENT or not any(entry_offset in section for section in code.code_ranges):
        raise damaged(f"kernel {name!r} starts outside its code, or unaligned")

    argument_bytes = _number(entry[".kernarg_segment_size"], MAX_ARGUMENT_BYTES, "bytes of arguments")
    shared_bytes = descriptor.group_segment_fixed_size
    args, hidden = [], {}
    for argument in entry.get(".args", ()):
        kind = argument[".value_kind"]
        offset = _number(argument[".offset"], argument_bytes, "as an argument's offset")
        size = _number(argument[".size"], argument_bytes - offset, "as an argument's size")
        if kind == "by_value":
            args.append(ArgSlot(offset, size, ArgKind.VALUE))
        elif kind == "global_buffer" and size == POINTER_BYTES:
            # Not .is_const: a kernel may cast that away.
            reads_only = argument.get(".actual_access") == "read_only" or argument.get(".address_space") == "constant"
            args.append(ArgSlot(offset, size, ArgKind.READ if reads_only else ArgKind.WRITE))
        elif kind == DYNAMIC_SHARED_POINTER:
            if kind in hidden:
                raise CompileError(f"kernel {name!r} has several pointers to shared memory; take one, and divide it")
            alignment = _number(argument.get(".pointee_align", 1), CODE_ALIGNMENT, "as an alignment")
            shared_bytes = align_up(shared_bytes, max(alignment, SHARED_POINTER_ALIGNMENT))
            hidden[kind] = (offset, size)
        elif kind.startswith("hidden_"):
            hidden[kind] = (offset, size)
        else:
            raise CompileError(f"kernel {name!r} has an argument of kind {kind[:40]!r}; only buffers and values work")

    required_block = None
    if required := entry.get(".reqd_workgroup_size"):
        x, y, z = (_number(size, 1 << 16, "as a block size") for size in required)
        required_block = (x, y, z)
    max_threads = _number(entry[".max_flat_workgroup_size"], 1 << 16, "threads in a block")
    return KernelMetadata(
        Signature(name, tuple(args), shared_bytes, max_threads, required_block),
        descriptor,
        descriptor_offset,
        entry_offset,
        argument_bytes,
        _number(entry[".kernarg_segment_align"], CODE_ALIGNMENT, "as the alignment of its arguments"),
        hidden,
    )


def _number(value: object, limit: int, what: str) -> int:
    if not isinstance(value, int) or not 0 <= value <= limit:
        raise damaged(f"a kernel has {str(value)[:40]} {what}, where the limit is {limit}")
    return value
