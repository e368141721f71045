"""mmap of memory objects (kgsl_get_unmapped_area, kgsl_mmap). A mapping keeps its object and its file alive."""

from __future__ import annotations

import errno
import itertools
import os
from collections import Counter, deque
from typing import NamedTuple

from baregpu.autogen import kgsl
from baregpu.core.units import KIB, MIB, CpuAddress
from baregpu.host.memory import Mapping
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.kgsl import addresses
from baregpu.mockgpu.kgsl.objects import MemoryObject, Objects
from baregpu.mockgpu.pages import SHARED_FILE_NAME, Pages, SharedFile
from baregpu.mockgpu.user_memory import Caller, Region

SVM_ALIGNMENTS = (2 * MIB, MIB, 64 * KIB, addresses.PAGE)


class _View(NamedTuple):
    shown: MemoryObject
    file: object


class Mappings:
    def __init__(self, objects: Objects, user: Caller) -> None:
        self.of_file: Counter[object] = Counter()
        self._objects, self._user = objects, user
        self._here: dict[int, _View] = {}
        """In this process, by address."""
        self._elsewhere: dict[int, list[_View]] = {}
        """In a client of `mock run`, by the inode of the pages. Nothing announces its munmap."""
        self._gone: deque[_View] = deque()

    def map(self, file: object, offset: int, size: int, at: CpuAddress | None) -> Mapping:
        found = self._objects.find(offset >> addresses.PAGE_SHIFT) or self._objects.find(address=offset)
        if not found or not isinstance(found.backing, Pages):
            raise Refusal(errno.EINVAL, f"the offset {offset:#x} names no object with KGSL's pages (get_mmap_entry)")
        if size != found.size:
            raise Refusal(errno.ERANGE, f"exactly {found.size} bytes must be mapped, not {size} (get_mmap_entry)")
        if found.flags & kgsl.KGSL_MEMFLAGS_USE_CPU_MAP:
            if found.address:
                raise Refusal(errno.EBUSY, "an object with USE_CPU_MAP is mapped only once (_gpu_set_svm_region)")
            at = at or self._choose_address(found)
            self._objects.place_shared(found, at)
        mapping = (found.cache.pages if found.cache else found.backing).map_for_cpu(size, at)
        if isinstance(mapping, SharedFile):
            self._elsewhere.setdefault(os.fstat(mapping.fd).st_ino, []).append(_View(found, file))
        else:
            self._here[mapping.address] = _View(found, file)
        found.references += 1
        self.of_file[file] += 1
        return mapping

    def covers(self, address: int) -> bool:
        if self._elsewhere:
            return any(region.start <= address < region.end for region in self._clients_regions())
        return any(0 <= address - start < view.shown.size for start, view in self._here.copy().items())

    def unmapping(self, address: int, size: int) -> None:
        """From any thread, the garbage collector's too, so the rest is left to `settle`."""
        exact = self._here.get(address)
        views = {address: exact} if exact and exact.shown.size == size else self._here.copy()
        for start, view in views.items():
            covered = address <= start and start + view.shown.size <= address + size
            if covered and self._here.pop(start, None) is view:
                self._gone.append(view)

    def settle(self, *, files_wait: bool) -> None:
        """Drop the references of the mappings that have gone."""
        if any(files_wait or views[0].shown.freed for views in self._elsewhere.values()):
            for inode in self._elsewhere.keys() - {region.inode for region in self._clients_regions()}:
                self._gone += self._elsewhere.pop(inode)
        while self._gone:
            shown, file = self._gone.popleft()
            self.of_file[file] -= 1
            self._objects.put(shown)

    def _clients_regions(self) -> list[Region]:
        return [region for region in self._user.regions() if SHARED_FILE_NAME.encode() in region.name]

    def _choose_address(self, found: MemoryObject) -> CpuAddress:
        """The highest that is free on both CPU and GPU."""
        window = addresses.LOW if found.flags & kgsl.KGSL_MEMFLAGS_FORCE_32BIT else addresses.SVM
        alignment = next(each for each in SVM_ALIGNMENTS if each <= found.alignment)
        regions = itertools.takewhile(lambda region: region.start < window.stop, self._user.regions())
        address = self._objects.addresses.highest_gap(window, found.size, alignment, (each[:2] for each in regions))
        if address is None:
            reason = f"no {found.size} bytes are free from {window.start:#x} to {window.stop:#x} (_get_svm_area)"
            raise Refusal(errno.ENOMEM, reason)
        return CpuAddress(address)
