"""The ioctls that allocate, import, describe and free memory, and maintain the CPU's cache (kgsl.c)."""

from __future__ import annotations

import ctypes
import errno
from array import array

from baregpu.autogen import kgsl
from baregpu.core.units import KIB, MIB, align_up
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.kgsl.addresses import PAGE, PAGE_SHIFT
from baregpu.mockgpu.kgsl.arguments import ENOTSUPP, read_struct
from baregpu.mockgpu.kgsl.board import Board
from baregpu.mockgpu.kgsl.cpu_cache import CpuCache
from baregpu.mockgpu.kgsl.mappings import Mappings
from baregpu.mockgpu.kgsl.objects import MemoryObject, Objects
from baregpu.mockgpu.pages import Pages
from baregpu.mockgpu.user_memory import Caller

MAX_OBJECT_BYTES = (1 << 32) - 1
MAX_ALIGNMENT_SHIFT = 25
MAX_SYNCED_OBJECTS = 128
MAX_SYNCED_IDS = 1024
WRITE_BACK = kgsl.KGSL_CACHEMODE_WRITEBACK << kgsl.KGSL_CACHEMODE_SHIFT
WRITE_THROUGH = kgsl.KGSL_CACHEMODE_WRITETHROUGH << kgsl.KGSL_CACHEMODE_SHIFT
IMPORT_FLAGS = (
    kgsl.KGSL_MEMFLAGS_GPUREADONLY
    | kgsl.KGSL_MEMTYPE_MASK
    | kgsl.KGSL_MEMALIGN_MASK
    | kgsl.KGSL_MEMFLAGS_USE_CPU_MAP
    | kgsl.KGSL_MEMFLAGS_SECURE
    | kgsl.KGSL_MEMFLAGS_FORCE_32BIT
    | kgsl.KGSL_MEMFLAGS_IOCOHERENT
)
"""Others are dropped in silence. An import thus counts as write-combined, and no ioctl maintains its cache."""
ALLOCATION_FLAGS = IMPORT_FLAGS | kgsl.KGSL_CACHEMODE_MASK
USER_ADDRESS = (kgsl.KGSL_USER_MEM_TYPE_ADDR + 1) << kgsl.KGSL_MEMFLAGS_USERMEM_SHIFT


class Memory:
    def __init__(self, board: Board, objects: Objects, mappings: Mappings, user: Caller) -> None:
        self._board, self._objects, self._mappings, self._user = board, objects, mappings, user

    def gpuobj_alloc(self, args: kgsl.kgsl_gpuobj_alloc) -> None:
        new = self._allocate(args.size, args.flags)
        args.id, args.flags, args.size, args.mmapsize = new.id, new.flags, new.size, new.size

    def gpumem_alloc_id(self, args: kgsl.kgsl_gpumem_alloc_id) -> None:
        new = self._allocate(args.size, args.flags)
        args.id, args.flags, args.size, args.mmapsize, args.gpuaddr = new.id, new.flags, new.size, new.size, new.address

    def gpumem_alloc(self, args: kgsl.kgsl_gpumem_alloc) -> None:
        """The caller learns no id, so the object must have an address at once."""
        new = self._allocate(args.size, args.flags & ~kgsl.KGSL_MEMFLAGS_USE_CPU_MAP)
        args.flags, args.size, args.gpuaddr = new.flags, new.size, new.address

    def gpuobj_import(self, args: kgsl.kgsl_gpuobj_import) -> None:
        """`priv_len` is both the size of the struct and that of the memory (_gpuobj_map_useraddr)."""
        _check_kind(args.type, ENOTSUPP)
        source = read_struct(self._user, kgsl.kgsl_gpuobj_import_useraddr, args.priv, args.priv_len)
        new = self._import(source.virtaddr, args.priv_len, args.flags, (MIB, 64 * KIB))
        args.id, args.flags = new.id, new.flags

    def map_user_mem(self, args: kgsl.kgsl_map_user_mem) -> None:
        _check_kind(args.memtype, errno.EOPNOTSUPP)
        if args.offset:
            raise Refusal(errno.EINVAL, "user memory takes no offset (kgsl_setup_anon_useraddr)")
        new = self._import(args.hostptr, args.len, args.flags & ~kgsl.KGSL_MEMFLAGS_FORCE_32BIT, (2 * MIB, MIB))
        args.gpuaddr, args.flags = new.address, new.flags

    def gpuobj_info(self, args: kgsl.kgsl_gpuobj_info) -> None:
        found = self._objects.get(args.id)
        args.gpuaddr, args.flags, args.va_addr = found.address, found.flags, 0
        args.size = args.va_len = found.size

    def gpumem_get_info(self, args: kgsl.kgsl_gpumem_get_info) -> None:
        found = self._objects.get(args.id, args.gpuaddr)
        args.id, args.gpuaddr, args.flags, args.useraddr = found.id, found.address, found.flags, 0
        args.size = args.mmapsize = found.size

    def gpuobj_set_info(self, args: kgsl.kgsl_gpuobj_set_info) -> None:
        """Only debugfs would show the metadata."""
        found = self._objects.get(args.id)
        if args.flags & kgsl.KGSL_GPUOBJ_SET_INFO_TYPE:
            kind = args.type << kgsl.KGSL_MEMTYPE_SHIFT
            if kind & ~kgsl.KGSL_MEMTYPE_MASK:
                raise Refusal(errno.EINVAL, f"{args.type} is no type of memory (kgsl_ioctl_gpuobj_set_info)")
            found.flags = found.flags & ~kgsl.KGSL_MEMTYPE_MASK | kind

    def gpumem_free_id(self, args: kgsl.kgsl_gpumem_free_id) -> None:
        self._objects.free(self._objects.get(args.id))

    def sharedmem_free(self, args: kgsl.kgsl_sharedmem_free) -> None:
        self._objects.free(self._objects.get(address=args.gpuaddr))

    def gpuobj_sync(self, args: kgsl.kgsl_gpuobj_sync) -> None:
        if not 0 < args.count <= MAX_SYNCED_OBJECTS:
            raise Refusal(errno.EINVAL, f"the count must be from 1 to {MAX_SYNCED_OBJECTS} (kgsl_ioctl_gpuobj_sync)")
        address = args.objs
        for _ in range(args.count):
            item = read_struct(self._user, kgsl.kgsl_gpuobj_sync_obj, address, args.obj_len)
            found = self._objects.find(item.id)
            if not found:
                return  # KGSL means to skip an unknown id, but never steps past it.
            _maintain(found, item.op, item.offset, item.length)
            address += ctypes.sizeof(item)

    def gpumem_sync_cache(self, args: kgsl.kgsl_gpumem_sync_cache) -> None:
        _maintain(self._objects.get(args.id, args.gpuaddr), args.op, args.offset, args.length)

    def gpumem_sync_cache_bulk(self, args: kgsl.kgsl_gpumem_sync_cache_bulk) -> None:
        if not args.id_list or not 0 < args.count <= MAX_SYNCED_IDS:
            raise Refusal(errno.EINVAL, f"it takes from 1 to {MAX_SYNCED_IDS} ids (kgsl_ioctl_gpumem_sync_cache_bulk)")
        ids = array("I")
        ids.frombytes(self._user.read(args.id_list, args.count * ids.itemsize))
        args.op &= ~kgsl.KGSL_GPUMEM_CACHE_RANGE
        if args.op & kgsl.KGSL_GPUMEM_CACHE_FLUSH:
            for found in filter(None, map(self._objects.find, set(ids))):
                _maintain(found, args.op)

    def sharedmem_flush_cache(self, args: kgsl.kgsl_sharedmem_free) -> None:
        _maintain(self._objects.get(address=args.gpuaddr), kgsl.KGSL_GPUMEM_CACHE_FLUSH)

    def _allocate(self, size: int, flags: int) -> MemoryObject:
        """KGSL hands out zeroed pages (_kgsl_pool_zero_page)."""
        flags, size = self._granted(flags & ALLOCATION_FLAGS), align_up(size, PAGE)
        if not 0 < size <= MAX_OBJECT_BYTES:
            raise Refusal(errno.EINVAL, f"{size} bytes are none, or not below 4 GiB (gpumem_alloc_entry)")
        if flags & WRITE_THROUGH:
            flags |= WRITE_BACK  # kgsl_filter_cachemode
        free = self._board.memory_bytes - self._objects.allocated_bytes
        if size > free:
            raise Refusal(errno.ENOMEM, f"{size} bytes are more than the {free} free (kgsl_sharedmem_page_alloc_user)")
        pages = Pages(size, shared=True)
        unsnooped = flags & WRITE_BACK == WRITE_BACK and not flags & kgsl.KGSL_MEMFLAGS_IOCOHERENT
        cache = CpuCache(pages) if unsnooped and self._board.models_cpu_cache else None
        return self._objects.add(MemoryObject(size, flags, pages, cache))

    def _import(self, address: int, size: int, flags: int, alignments: tuple[int, ...]) -> MemoryObject:
        """It gets the first of the `alignments` that it is as large as."""
        flags = self._granted(flags & IMPORT_FLAGS) | USER_ADDRESS
        if not address or address % PAGE:
            raise Refusal(errno.EINVAL, f"{address:#x} is not the address of a page (kgsl_setup_useraddr)")
        if self._mappings.covers(address):
            raise Refusal(errno.EFAULT, f"the memory at {address:#x} is KGSL's own (kgsl_setup_dmabuf_useraddr)")
        if not size or size % PAGE:
            raise Refusal(errno.EINVAL, f"{size} bytes are not whole pages (kgsl_setup_anon_useraddr)")
        try:
            pinned = self._user.pin(address, size, writable=not flags & kgsl.KGSL_MEMFLAGS_GPUREADONLY)
        except Refusal as refusal:
            if refusal.code not in (errno.EFAULT, errno.EPERM):
                raise
            raise Refusal(errno.EFAULT, f"cannot pin {size} bytes at {address:#x} (memdesc_sg_virt)") from None
        if alignment := next((each for each in alignments if size >= each), 0):
            flags = _with_alignment(flags, alignment.bit_length() - 1)
        shared = address if flags & kgsl.KGSL_MEMFLAGS_USE_CPU_MAP else 0
        return self._objects.add(MemoryObject(size, flags, pinned, address=shared))

    def _granted(self, flags: int) -> int:
        """What kgsl_memdesc_init makes of them."""
        if flags & kgsl.KGSL_MEMFLAGS_SECURE:
            raise Refusal(errno.EOPNOTSUPP, "the mock does not model secure memory")
        if not self._board.io_coherent:
            flags &= ~kgsl.KGSL_MEMFLAGS_IOCOHERENT
        shift = (flags & kgsl.KGSL_MEMALIGN_MASK) >> kgsl.KGSL_MEMALIGN_SHIFT
        return _with_alignment(flags, min(max(shift, PAGE_SHIFT), MAX_ALIGNMENT_SHIFT))


def _with_alignment(flags: int, shift: int) -> int:
    return flags & ~kgsl.KGSL_MEMALIGN_MASK | shift << kgsl.KGSL_MEMALIGN_SHIFT


def _check_kind(kind: int, code: int) -> None:
    if kind == kgsl.KGSL_USER_MEM_TYPE_DMABUF:
        raise Refusal(errno.EINVAL, "the descriptor is no dma-buf, of which the mock has none (dma_buf_get)")
    if kind != kgsl.KGSL_USER_MEM_TYPE_ADDR:
        raise Refusal(code, f"memory of type {kind} cannot be imported (kgsl.c)")


def _maintain(found: MemoryObject, operation: int, offset: int = 0, size: int = 0) -> None:
    if not operation & kgsl.KGSL_GPUMEM_CACHE_FLUSH:
        raise Refusal(errno.EINVAL, f"{operation:#x} neither cleans nor invalidates (_kgsl_gpumem_sync_cache)")
    if found.flags & WRITE_BACK != WRITE_BACK:
        return
    if not operation & kgsl.KGSL_GPUMEM_CACHE_RANGE:
        offset, size = 0, found.size
    if not 0 < size <= MAX_OBJECT_BYTES:
        raise Refusal(errno.EINVAL, f"cannot maintain {size} bytes (kgsl_cache_range_op)")
    if offset + size > found.size:
        raise Refusal(errno.ERANGE, f"{size} bytes at {offset} leave an object of {found.size} (kgsl_cache_range_op)")
    if found.cache:
        invalidate = bool(operation & kgsl.KGSL_GPUMEM_CACHE_INV)
        written = bool(operation & kgsl.KGSL_GPUMEM_CACHE_RANGE) and not invalidate
        found.cache.maintain(offset, size, invalidate=invalidate, written=written)
