"""Address spaces, whose page directories the driver makes and names (nouveau's r535/vmm.c)."""

from typing import Any

from baregpu.autogen import nv_gsp_rm as internal
from baregpu.autogen import nv_status as nv
from baregpu.mockgpu.nv.pci.gsp.manager import control, manager_of
from baregpu.mockgpu.nv.pci.physical import Aperture
from baregpu.mockgpu.nv.pci.walker import Translator
from baregpu.mockgpu.nvrm.gpu import PAGE
from baregpu.mockgpu.nvrm.objects import Device, Site
from baregpu.mockgpu.nvrm.spaces import VaSpace
from baregpu.mockgpu.nvrm.status import Failed, not_modelled

ROOTS = {2: (4, 47), 3: (2, 56)}
"""By the MMU's version: the entries of the top directory, and the address bit at which its index starts."""
GMMU_APERTURES = {1: Aperture.VRAM, 3: Aperture.SYSTEM, 4: Aperture.SYSTEM}  # GMMU_APERTURE_* of gmmu_fmt.h


class DriverSpace(VaSpace):
    interfaces = (0x90F1,)
    directory_source = "DMA_SET_PAGE_DIRECTORY, or COPY_SERVER_RESERVED_PDES for a space that RM shares,"

    def __init__(self, site: Site, params: Any) -> None:
        super().__init__(site, params)
        self.has_page_directory = False
        self.root: tuple[Aperture, int] | None = None

    @property
    def translator(self) -> Translator:
        assert isinstance(self.tables.space, Translator)
        return self.tables.space

    def bind(self, aperture: Aperture, address: int) -> None:
        manager = manager_of(self)
        if self.root:
            raise Failed(nv.NV_ERR_INVALID_STATE, f"{self} has a page directory (gvaspaceExternalRootDirCommit)")
        manager.check_memory("the page directory", aperture, address, PAGE, PAGE)
        self.root, self.has_page_directory = (aperture, address), True
        self.tables.space = manager.core.transact(manager.mmu.space, aperture, address)

    def unbind(self) -> None:
        manager, root = manager_of(self), self.root
        self.root, self.has_page_directory = None, False
        others = (each for client in manager.clients.values() for each in client.objects.values())
        if root and not any(isinstance(other, DriverSpace) and other.root == root for other in others):
            manager.core.transact(manager.mmu.forget, *root)

    def miss_kind(self, address: int) -> str:
        miss = self.translator.misses.get(address)
        return miss.kind if miss else "PTE"

    def destroy(self) -> None:
        self.unbind()


@control(internal.NV0080_CTRL_CMD_DMA_SET_PAGE_DIRECTORY, internal.NV0080_CTRL_DMA_SET_PAGE_DIRECTORY_PARAMS)
def set_page_directory(device: Device, params: Any) -> None:
    space = device.client.find(params.hVASpace, DriverSpace)
    if not space.external:
        raise not_modelled("a new page directory for a space that is not IS_EXTERNALLY_OWNED")
    entries, shift = ROOTS[manager_of(device).core.asic.mmu_version]
    if params.numEntries > entries or params.numEntries << shift < space.limit:
        reason = f"the top directory has {entries} entries; {params.numEntries} are too many, or too few for the space"
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, f"{reason} (gvaspaceExternalRootDirCommit)")
    in_vram = internal.NV0080_CTRL_DMA_SET_PAGE_DIRECTORY_FLAGS.named(params.flags)["APERTURE"] == "VIDMEM"
    space.bind(Aperture.VRAM if in_vram else Aperture.SYSTEM, params.physAddress)


@control(internal.NV0080_CTRL_CMD_DMA_UNSET_PAGE_DIRECTORY, internal.NV0080_CTRL_DMA_UNSET_PAGE_DIRECTORY_PARAMS)
def unset_page_directory(device: Device, params: Any) -> None:
    space = device.client.find(params.hVASpace, DriverSpace)
    if not (space.external and space.root):
        raise Failed(nv.NV_ERR_INVALID_STATE, f"{space} was given no page directory (gvaspaceExternalRootDirRevoke)")
    if any(channel.space is space for channel in manager_of(device).channels.values()):
        raise not_modelled("taking the page directory from a space that has channels")
    space.unbind()


@control(
    internal.NV90F1_CTRL_CMD_VASPACE_COPY_SERVER_RESERVED_PDES,
    internal.NV90F1_CTRL_VASPACE_COPY_SERVER_RESERVED_PDES_PARAMS,
)
def _share_directories(space: DriverSpace, params: Any) -> None:
    """Real firmware maps its own buffers in that range. The mock has none, and takes only the top directory."""
    manager, source = manager_of(space), "(gvaspaceCopyServerReservedPdes)"
    if space.external:
        raise Failed(nv.NV_ERR_INVALID_STATE, f"RM keeps no range in {space}, which is externally owned {source}")
    size, low, end = params.pageSize, params.virtAddrLo, params.virtAddrHi + 1
    if size.bit_count() != 1 or low % size or end % size or low >= end:
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, f"the range is not made of whole pages of pageSize {source}")
    levels = params.levels[: params.numLevelsToCopy]
    _, shift = ROOTS[manager.core.asic.mmu_version]
    if not 0 < params.numLevelsToCopy <= len(params.levels) or levels[0].pageShift != shift:
        raise Failed(nv.NV_ERR_INVALID_ARGUMENT, f"the levels must start at the top, with pageShift {shift} {source}")
    for level in levels:
        if level.aperture not in GMMU_APERTURES or not level.size:
            raise Failed(nv.NV_ERR_INVALID_ARGUMENT, f"a level has no size, or no GMMU_APERTURE_* {source}")
        manager.check_memory("a page directory", GMMU_APERTURES[level.aperture], level.physAddress, level.size, PAGE)
    space.bind(GMMU_APERTURES[levels[0].aperture], levels[0].physAddress)
