"""The security processor, which checks and places all other firmware (amdgpu_psp.c, psp_v13_0.c, psp_v14_0.c)."""

import ctypes
import re

from baregpu.autogen import amd_psp as abi
from baregpu.core.errors import DeviceUnavailable
from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import MIB, align_up, format_bytes
from baregpu.drivers.am.pci.chip import Chip
from baregpu.drivers.am.pci.firmware import Firmware, Image
from baregpu.hcq.ranges import Run
from baregpu.host.pci.mmio import halves

# The mailboxes.
BOOT_STATUS = "C2PMSG_33"
LOADER_COMMAND = "C2PMSG_35"
LOADER_ADDRESS = "C2PMSG_36"
RING_COMMAND = "C2PMSG_64"
RING_WRITE_POINTER = "C2PMSG_67"
RING_ADDRESS = ("C2PMSG_69", "C2PMSG_70")
RING_SIZE = "C2PMSG_71"
SIGN_OF_LIFE = "C2PMSG_81"

BOOT_ORDER = {
    "KDB": abi.PSP_BL__LOAD_KEY_DATABASE,
    "SPL": abi.PSP_BL__LOAD_TOS_SPL_TABLE,
    "SYS_DRV": abi.PSP_BL__LOAD_SYSDRV,
    "SOC_DRV": abi.PSP_BL__LOAD_SOCDRV,
    "INTF_DRV": abi.PSP_BL__LOAD_INTFDRV,
    "DBG_DRV": abi.PSP_BL__LOAD_DBGDRV,
    "RAS_DRV": abi.PSP_BL__LOAD_RASDRV,
    "IPKEYMGR_DRV": abi.PSP_BL__LOAD_IPKEYMGRDRV,
}
LOADER_ADDRESS_SHIFT = 20
RING_TYPE_SHIFT = 16
HANDSHAKE_SECONDS = 0.02
"""amdgpu leaves a mailbox alone for this long after a command to the secure OS."""
PSP_SECONDS = 5.0
DISPENSABLE = re.compile(r"RLC_RESTORE_LIST_\w+|RS64_(PFP|ME)(_\w+)?|RS64_MEC_P[1-3]_STACK")
"""For power gating, graphics and further pipes. As in amdgpu, a refusal of these does not end the boot."""


class Psp:
    def __init__(self, chip: Chip, firmware: Firmware) -> None:
        self._chip = chip
        self._firmware = firmware
        self._layout = chip.layout
        self._mailboxes = chip.block("MP0").within(chip.family.psp_prefix)
        self._fence = 0
        self._tmr_bytes = 0

    def secure_os_is_alive(self) -> bool:
        return self._mailboxes.read(SIGN_OF_LIFE) != 0

    def wait_for_boot_loader(self, what: str = "the PSP boot loader's start") -> None:
        value = self._mailboxes.wait(LOADER_COMMAND, lambda value: value & abi.MBOX_READY_FLAG, what, PSP_SECONDS)
        if value & abi.MBOX_STATUS_MASK:
            self._chip.notes.append(f"{what} ended with the status {value:#x}")

    def load_boot_components(self) -> None:
        """The keys and drivers that the secure OS needs (psp_hw_start)."""
        components = self._firmware.components
        for name, command in BOOT_ORDER.items():
            if name in components and not self.secure_os_is_alive():
                source = "KDB" if name == "SPL" and self._chip.family.spl_is_key_database else name
                self._hand_to_boot_loader(components.get(source, components[name]), command)
                self.wait_for_boot_loader(f"the PSP boot loader's loading of {name}")

    def start_secure_os(self) -> None:
        """psp_v13_0_bootloader_load_sos."""
        if not self.secure_os_is_alive():
            self._hand_to_boot_loader(self._firmware.components["SOS"], abi.PSP_BL__LOAD_SOSDRV)
            self._chip.clock.sleep(HANDSHAKE_SECONDS)
            self._mailboxes.wait(SIGN_OF_LIFE, bool, "the secure OS's start", PSP_SECONDS)

    def create_ring(self) -> None:
        """psp_v13_0_ring_create."""
        if self._mailboxes.read(RING_SIZE):  # of a process that died before the SMU ran, so that no reset was possible
            self._control_ring(abi.GFX_CTRL_CMD_ID_DESTROY_RINGS, "destroying the old PSP ring")
        self._mailboxes.wait(RING_COMMAND, lambda value: value & abi.MBOX_READY_FLAG, "the secure OS", PSP_SECONDS)
        ring = self._layout.psp_ring
        self._chip.vram.store(ring)
        self._chip.vram.store(self._layout.psp_fence)
        self._chip.flush_hdp()
        self._mailboxes.write_pair(*RING_ADDRESS, self._chip.mc_address(ring.address))
        self._mailboxes.write(RING_SIZE, ring.size)
        if status := self._control_ring(abi.PSP_RING_TYPE__KM << RING_TYPE_SHIFT, "creating the PSP ring"):
            raise DeviceUnavailable(f"the PSP refused its ring with the status {status:#x}")

    def reservations(self) -> list[Run]:
        """The VRAM that newer firmware says it keeps (psp_update_fw_reservation)."""
        since = self._chip.family.reservations_since
        found = []
        if since is not None and self._firmware.secure_os_version >= since:
            for command in (abi.GFX_CMD_ID_FB_FW_RESERV_ADDR, abi.GFX_CMD_ID_FB_FW_RESERV_EXT_ADDR):
                response = self._submit(abi.psp_gfx_cmd_resp(cmd_id=command), "the question for its VRAM", needed=False)
                info = response.uresp.fw_reserve_info
                if not response.status and info.reserve_size:
                    start = info.reserve_base_address_hi << 32 | info.reserve_base_address_lo
                    at_top = start + info.reserve_size == self._chip.vram.size
                    if command == abi.GFX_CMD_ID_FB_FW_RESERV_ADDR and not at_top:
                        self._chip.notes.append(f"the PSP's reserve at {start:#x} does not end with VRAM; ignored")
                        return []
                    found.append(Run(start, align_up(info.reserve_size, MIB)))
        return sorted(found)

    def load_table_of_contents(self) -> None:
        """From it, the PSP works out how much trusted memory the graphics firmware needs (psp_load_toc)."""
        table = self._firmware.components["TOC"]
        command = abi.psp_gfx_cmd_resp(cmd_id=abi.GFX_CMD_ID_LOAD_TOC)
        request = command.cmd.cmd_load_toc
        request.toc_phy_addr_lo, request.toc_phy_addr_hi = halves(self._stage(table))
        request.toc_size = len(table)
        self._tmr_bytes = self._submit(command, "the table of contents").tmr_size

    def load_smu(self) -> None:
        """Before the trusted memory, because the SMU manages the fabric's sleep states (psp_hw_start)."""
        self._load(self._firmware.smu)

    def set_up_trusted_memory(self) -> None:
        """psp_tmr_load."""
        chip, tmr = self._chip, self._layout.tmr
        if chip.family.boot_time_tmr:
            return
        if not 0 < self._tmr_bytes <= tmr.size:
            wanted, room = format_bytes(self._tmr_bytes), format_bytes(tmr.size)
            raise DeviceUnavailable(f"the PSP asks for {wanted} of trusted memory, and the driver has room for {room}")
        command = abi.psp_gfx_cmd_resp(cmd_id=abi.GFX_CMD_ID_SETUP_TMR)
        request = command.cmd.cmd_setup_tmr
        request.buf_phy_addr_lo, request.buf_phy_addr_hi = halves(chip.mc_address(tmr.address))
        request.system_phy_addr_lo, request.system_phy_addr_hi = halves(chip.physical_address(tmr.address))
        request.buf_size = self._tmr_bytes
        request.bitfield.virt_phy_addr = 1
        self._submit(command, "its trusted memory")

    def load_graphics_firmware(self) -> None:
        """psp_load_non_psp_fw."""
        for image in self._firmware.graphics:
            self._load(image, needed=not DISPENSABLE.fullmatch(image.kind))

    def start_autoload(self) -> None:
        """Let the RLC fetch each engine's firmware once the SMU powers it (psp_rlc_autoload_start, psp_rl_load)."""
        self._submit(abi.psp_gfx_cmd_resp(cmd_id=abi.GFX_CMD_ID_AUTOLOAD_RLC), "the RLC autoload")
        if register_list := self._firmware.components.get("RL"):
            self._load(Image("REG_LIST", register_list), needed=False)

    def report(self) -> list[str]:
        return self._mailboxes.status(BOOT_STATUS, LOADER_COMMAND, RING_COMMAND, RING_WRITE_POINTER, SIGN_OF_LIFE)

    def _stage(self, content: bytes) -> int:
        """psp_copy_fw."""
        self._chip.vram.store(self._layout.psp_staging, content)
        self._chip.flush_hdp()
        return self._chip.mc_address(self._layout.psp_staging.address)

    def _hand_to_boot_loader(self, content: bytes, command: int) -> None:
        self.wait_for_boot_loader()
        self._mailboxes.write(LOADER_ADDRESS, self._stage(content) >> LOADER_ADDRESS_SHIFT)
        self._mailboxes.write(LOADER_COMMAND, command)

    def _control_ring(self, command: int, what: str) -> int:
        self._mailboxes.write(RING_COMMAND, command)
        self._chip.clock.sleep(HANDSHAKE_SECONDS)
        answer = self._mailboxes.wait(RING_COMMAND, lambda value: value & abi.GFX_FLAG_RESPONSE, what, PSP_SECONDS)
        return answer & abi.MBOX_STATUS_MASK

    def _load(self, image: Image, needed: bool = True) -> None:
        command = abi.psp_gfx_cmd_resp(cmd_id=abi.GFX_CMD_ID_LOAD_IP_FW)
        request = command.cmd.cmd_load_ip_fw
        request.fw_phy_addr_lo, request.fw_phy_addr_hi = halves(self._stage(image.data))
        request.fw_size = len(image.data)
        request.fw_type = getattr(abi, f"GFX_FW_TYPE_{image.kind}")
        self._submit(command, f"the firmware {image.kind}", needed)

    def _submit(self, command: abi.psp_gfx_cmd_resp, what: str, needed: bool = True) -> abi.psp_gfx_resp:
        """psp_cmd_submit_buf, psp_ring_cmd_submit."""
        chip, layout = self._chip, self._layout
        chip.mmio.note(f"PSP command: {what}")
        self._fence += 1
        frame = abi.psp_gfx_rb_frame(fence_value=self._fence)
        frame.cmd_buf_addr_lo, frame.cmd_buf_addr_hi = halves(chip.mc_address(layout.psp_command.address))
        frame.fence_addr_lo, frame.fence_addr_hi = halves(chip.mc_address(layout.psp_fence.address))
        position = self._mailboxes.read(RING_WRITE_POINTER) * WORD_BYTES % layout.psp_ring.size
        chip.vram.store(layout.psp_command, bytes(command))
        chip.vram.store(Run(layout.psp_ring.address + position, ctypes.sizeof(frame)), bytes(frame))
        chip.flush_hdp()
        self._mailboxes.write(
            RING_WRITE_POINTER, (position + ctypes.sizeof(frame)) % layout.psp_ring.size // WORD_BYTES
        )

        def answered() -> bool:
            chip.mmio.check_on_bus()
            return chip.vram.word(layout.psp_fence.address) == self._fence

        chip.clock.wait_until(answered, seconds=PSP_SECONDS, what=f"the PSP's answer to {what}")
        place = layout.psp_command.address + abi.psp_gfx_cmd_resp.resp.offset
        response = abi.psp_gfx_resp.from_buffer_copy(chip.vram.read(place, ctypes.sizeof(abi.psp_gfx_resp)))
        if response.status:
            refusal = f"the PSP refused {what} with the status {response.status:#x}"
            if needed:
                raise DeviceUnavailable(refusal)
            chip.notes.append(refusal)
        return response
