"""The security processor (PSP): its boot loader, and the secure OS that loads all other firmware."""

import ctypes
from collections.abc import Callable
from functools import partial

from baregpu.autogen import amd_discovery
from baregpu.autogen import amd_psp as psp
from baregpu.core.registers import WORD_BITS, WORD_BYTES
from baregpu.core.units import MIB
from baregpu.mockgpu.amd.pci import images
from baregpu.mockgpu.amd.pci.core import Core
from baregpu.mockgpu.amd.pci.firmware import SOS_VERSIONS
from baregpu.mockgpu.amd.pci.hub import FB_BASE, Hub
from baregpu.mockgpu.amd.pci.smu import Smu
from baregpu.mockgpu.pci.core import ALL_ONES, Refused

# The mailboxes, by their number among the C2PMSG registers (psp_v13_0.c).
BOOT_DONE, BOOT_COMMAND, BOOT_ADDRESS, SOS_VERSION = 33, 35, 36, 58
RING_COMMAND, RING_WRITE, RING_LOW, RING_HIGH, RING_BYTES, SIGN_OF_LIFE = 64, 67, 69, 70, 71, 81

READY = psp.MBOX_READY_FLAG
FAILED = 0x6  # Linux tells only zero from the rest; this is TEE_ERROR_BAD_PARAMETERS, cut to a mailbox's width.
BAD_PARAMETERS = 0xFFFF0006
BOOT_ADDRESS_SHIFT = 20
PAGE_BYTES = 4096
TMR_BYTES = 19 * MIB
BOOT_TIME_RESERVE_BYTES = 64 * MIB
FRAME_WORDS = ctypes.sizeof(psp.psp_gfx_rb_frame) // WORD_BYTES
RESPONSE_OFFSET = psp.psp_gfx_cmd_resp.__dict__["resp"].offset
NEEDS_RESET = "a running card needs a mode-1 reset first (soc21_need_reset_on_init)"

# What the boot loader takes, in the order of psp_hw_start.
_BOOT_STEPS = {
    psp.PSP_BL__LOAD_KEY_DATABASE: "KDB",
    psp.PSP_BL__LOAD_TOS_SPL_TABLE: "SPL",
    psp.PSP_BL__LOAD_SYSDRV: "SYS_DRV",
    psp.PSP_BL__LOAD_SOCDRV: "SOC_DRV",
    psp.PSP_BL__LOAD_INTFDRV: "INTF_DRV",
    psp.PSP_BL__LOAD_DBGDRV: "DBG_DRV",
    psp.PSP_BL__LOAD_RASDRV: "RAS_DRV",
    psp.PSP_BL__LOAD_IPKEYMGRDRV: "IPKEYMGR_DRV",
    psp.PSP_BL__LOAD_SPDMDRV: "SPDM_DRV",
    psp.PSP_BL__LOAD_SOSDRV: "SOS",
}
# A step is required if amdgpu and tinygrad both take it. Only Navi 48's firmware has the further drivers.
_REQUIRED_STEPS = {
    11: ("KDB", "SPL", "SYS_DRV"),
    12: ("KDB", "SPL", "SYS_DRV", "SOC_DRV", "INTF_DRV", "DBG_DRV", "RAS_DRV"),
}
_GRAPHICS = ("SDMA_UCODE_TH0", "RS64_MEC", "RS64_MEC_P0_STACK", "IMU_I", "IMU_D", "RLC_IRAM", "RLC_DRAM_BOOT", "RLC_G")
REQUIRED_FIRMWARE = {
    11: (*_GRAPHICS, "SDMA_UCODE_TH1", "RLC_P", "RLC_V"),
    12: (*_GRAPHICS, "RS64_PFP", "RS64_PFP_P0_STACK", "RS64_ME", "RS64_ME_P0_STACK"),
}
_AUTOLOADED = ("RLC_", "RS64_", "IMU_", "SDMA_", "CP_", "MES_")
_TRUSTED_APPLICATIONS = (
    psp.GFX_CMD_ID_LOAD_TA,
    psp.GFX_CMD_ID_UNLOAD_TA,
    psp.GFX_CMD_ID_INVOKE_CMD,
    psp.GFX_CMD_ID_LOAD_ASD,
    psp.GFX_CMD_ID_BOOT_CFG,
)
NO_SECURE_OS = "the secure OS is not running (psp_v13_0_bootloader_load_sos)"

Command = psp.psp_gfx_cmd_resp


class Psp:
    def __init__(self, core: Core, hub: Hub, smu: Smu, protection_changed: Callable[[], None]) -> None:
        self._core, self._state, self._registers = core, core.state, core.registers
        self._hub, self._smu, self._protection_changed = hub, smu, protection_changed
        self._prefix = core.asic.blocks["MP0"].prefix + "SMN_C2PMSG_"
        self._last_image = (-1, -1, b"")  # Its address, the HDP flushes until then, and its digest
        self._commands: dict[int, Callable[[Command], None]] = {
            psp.GFX_CMD_ID_LOAD_TOC: self._load_toc,
            psp.GFX_CMD_ID_SETUP_TMR: self._set_up_tmr,
            psp.GFX_CMD_ID_DESTROY_TMR: self._destroy_tmr,
            psp.GFX_CMD_ID_LOAD_IP_FW: self._load_firmware,
            psp.GFX_CMD_ID_AUTOLOAD_RLC: self._autoload,
        }
        if core.asic.boot_time_tmr:
            self._commands[psp.GFX_CMD_ID_FB_FW_RESERV_ADDR] = self._report_reserve
            self._commands[psp.GFX_CMD_ID_FB_FW_RESERV_EXT_ADDR] = lambda command: None
        writers = core.registers.writers
        writers[self._name(BOOT_COMMAND)] = partial(self._mailbox, BOOT_COMMAND, self._boot_step)
        writers[self._name(RING_COMMAND)] = partial(self._mailbox, RING_COMMAND, self._control_ring)
        writers[self._name(RING_WRITE)] = self._run_ring
        core.registers.readers[self._name(RING_COMMAND)] = self._read_ring_mailbox
        core.registers.read_only(self._name(SIGN_OF_LIFE), self._name(BOOT_DONE))

    def power_on(self) -> None:
        self._set(BOOT_DONE, READY)
        self._set(BOOT_COMMAND, READY)
        size = self._core.vram.size
        with_tmr = min(BOOT_TIME_RESERVE_BYTES, size // 8 // MIB * MIB)
        self._state["reserved start"] = size - (
            with_tmr if self._core.asic.boot_time_tmr else amd_discovery.DISCOVERY_TMR_OFFSET
        )

    def pretend_booted(self) -> None:
        """As amdgpu leaves it."""
        self._start_secure_os(SOS_VERSIONS[self._core.asic.generation])
        self._set(RING_BYTES, PAGE_BYTES)
        self._state["psp ring bytes"] = PAGE_BYTES
        self._state["toc loaded"] = self._state["autoloaded"] = 1

    def _name(self, number: int) -> str:
        return f"{self._prefix}{number}"

    def _get(self, number: int) -> int:
        return self._registers.get(self._name(number))

    def _set(self, number: int, value: int) -> None:
        self._registers.set(self._name(number), value)

    def _hears(self) -> bool:
        self._core.counters.psp_commands += 1
        if silent := self._core.injected("psp-silent", self._core.counters.psp_commands):
            self._core.log("PSP", "no answer, as fault=psp-silent asks")
        return not silent

    def _read_ring_mailbox(self) -> int:
        if not self._get(SIGN_OF_LIFE):
            self._core.log("PSP", f"no ring mailbox: {NO_SECURE_OS}")
        return self._get(RING_COMMAND)

    def _mailbox(self, number: int, handler: Callable[[int], None], command: int) -> None:
        """The answer replaces the command: the ready flag, and a status below it."""
        self._set(number, command & ~READY)
        if number == RING_COMMAND and not self._get(SIGN_OF_LIFE):
            raise Refused(f"no answer: {NO_SECURE_OS}")
        if number == BOOT_COMMAND and self._get(SIGN_OF_LIFE):
            raise Refused(f"no answer: the boot loader has made way for the secure OS, and {NEEDS_RESET}")
        if not self._hears():
            return
        name = _name_of("PSP_BL__" if number == BOOT_COMMAND else "GFX_CTRL_CMD_ID_", command)
        self._core.record("psp", name, command)
        answer = READY if number == BOOT_COMMAND else READY | command & psp.GFX_CMD_ID_MASK
        try:
            handler(command)
        except Refused as refusal:
            self._core.refuse("PSP", f"{name}: {refusal}")
            answer |= FAILED
        self._set(number, answer)

    def _boot_step(self, command: int) -> None:
        if command in (psp.PSP_BL__DRAM_LONG_TRAIN, psp.PSP_BL__DRAM_SHORT_TRAIN):
            return
        if command not in _BOOT_STEPS:
            raise Refused("the boot loader has no such command (psp_bootloader_cmd)")
        name, order, generation = _BOOT_STEPS[command], list(_BOOT_STEPS.values()), self._core.asic.generation
        for earlier in order[: order.index(name)]:
            if earlier in _REQUIRED_STEPS[generation] and not self._state[f"loaded {earlier}"]:
                raise Refused(f"{earlier} must be loaded before {name} (psp_hw_start)")
        # psp_v13_0_bootloader_load_spl hands over the key database once more.
        types = ("SPL", "KDB") if name == "SPL" and generation == 11 else (name,)
        header = self._accept(name, types, self._get(BOOT_ADDRESS) << BOOT_ADDRESS_SHIFT, psp.PSP_1_MEG)
        if name == "SOS":
            self._start_secure_os(header.version)

    def _start_secure_os(self, version: int) -> None:
        self._set(SOS_VERSION, version)
        self._set(SIGN_OF_LIFE, 1)
        self._set(RING_COMMAND, READY)

    def _accept(self, name: str, types: tuple[str, ...], address: int, size: int) -> images.Header:
        counters = self._core.counters
        _check_aligned("the image", address)
        header = images.verify(partial(self._hub.read, address), size, types, self._core.asic.tag)
        last, self._last_image = self._last_image, (address, counters.hdp_flushes, header.digest)
        through_ring = name == "TOC" or name not in _BOOT_STEPS.values()
        if (
            through_ring
            and last[:2] == self._last_image[:2]
            and last != self._last_image
            and self._hub.in_vram(address)
        ):
            raise Refused("the image was written to VRAM with no HDP flush since (psp_ring_cmd_submit)")
        if self._core.injected("load-refused", counters.firmware_loads + 1):
            raise Refused("its signature is rejected, as fault=load-refused asks")
        counters.firmware_loads += 1
        self._core.record("firmware", name, images.HEADER.size + header.body_bytes)
        self._state[f"loaded {name}"] = 1
        return header

    def _control_ring(self, command: int) -> None:
        state = self._state
        if command in (psp.GFX_CTRL_CMD_ID_DESTROY_RINGS, psp.GFX_CTRL_CMD_ID_DESTROY_GPCOM_RING):
            state["psp ring bytes"] = 0
            return
        if command != psp.GFX_CTRL_CMD_ID_INIT_GPCOM_RING:
            raise Refused("the mock models only the kernel's ring (psp_v13_0_ring_create)")
        if state["psp ring bytes"]:
            raise Refused("the ring exists already (psp_v13_0_ring_stop)")
        address, size = self._get(RING_HIGH) << WORD_BITS | self._get(RING_LOW), self._get(RING_BYTES)
        _check_aligned("the ring", address)
        if not size or size % (FRAME_WORDS * WORD_BYTES):
            raise Refused(f"{size} bytes are not whole frames (psp_ring_init)")
        self._hub.read(address, WORD_BYTES)
        state["psp ring"], state["psp ring bytes"], state["psp ring read"] = address, size, 0
        self._set(RING_WRITE, 0)

    def _run_ring(self, pointer: int) -> None:
        state = self._state
        self._set(RING_WRITE, pointer)
        words = state["psp ring bytes"] // WORD_BYTES
        if not words:
            raise Refused("no answer: there is no ring (psp_v13_0_ring_create)")
        if pointer % FRAME_WORDS or pointer >= words:
            raise Refused(f"no answer: {pointer} is no frame's place in a ring of {words} words (psp_ring_cmd_submit)")
        while (position := state["psp ring read"]) != pointer and self._hears():
            state["psp ring read"] = (position + FRAME_WORDS) % words
            data = self._hub.read(state["psp ring"] + position * WORD_BYTES, FRAME_WORDS * WORD_BYTES)
            self._run_frame(psp.psp_gfx_rb_frame.from_buffer_copy(data))

    def _run_frame(self, frame: psp.psp_gfx_rb_frame) -> None:
        address = frame.cmd_buf_addr_hi << WORD_BITS | frame.cmd_buf_addr_lo
        _check_aligned("no answer: the command", address)
        command = Command.from_buffer_copy(self._hub.read(address, ctypes.sizeof(Command)))
        command.resp = psp.psp_gfx_resp()
        name = _name_of("GFX_CMD_ID_", command.cmd_id)
        self._core.record("psp", name, command.cmd_id)
        try:
            if handler := self._commands.get(command.cmd_id):
                handler(command)
            else:
                known = command.cmd_id in _TRUSTED_APPLICATIONS
                command.resp.status = psp.TEE_ERROR_NOT_SUPPORTED if known else psp.PSP_ERR_UNKNOWN_COMMAND
                self._core.log("PSP", f"{name}: this chip lacks the command, or the mock does not model it")
        except Refused as refusal:
            self._core.refuse("PSP", f"{name}: {refusal}")
            command.resp.status = BAD_PARAMETERS
        self._hub.write(address + RESPONSE_OFFSET, bytes(command.resp))
        fence = frame.fence_addr_hi << WORD_BITS | frame.fence_addr_lo
        self._hub.write(fence, frame.fence_value.to_bytes(WORD_BYTES, "little"))

    def _load_toc(self, command: Command) -> None:
        if self._state["autoloaded"]:
            raise Refused(NEEDS_RESET)
        toc = command.cmd.cmd_load_toc
        self._accept("TOC", ("TOC",), toc.toc_phy_addr_hi << WORD_BITS | toc.toc_phy_addr_lo, toc.toc_size)
        self._state["toc loaded"] = 1
        command.resp.tmr_size = TMR_BYTES

    def _set_up_tmr(self, command: Command) -> None:
        tmr, state = command.cmd.cmd_setup_tmr, self._state
        start = (tmr.buf_phy_addr_hi << WORD_BITS | tmr.buf_phy_addr_lo) - FB_BASE
        if self._core.asic.boot_time_tmr:
            raise Refused("this chip's boot firmware has set it up (psp_hw_start, boot_time_tmr)")
        if state["tmr end"] or state["autoloaded"]:
            raise Refused(f"there is one already; {NEEDS_RESET}")
        if not state["toc loaded"]:
            raise Refused("the TOC, which tells its size, must be loaded first (psp_tmr_init)")
        if not self._smu.running:
            raise Refused("the SMU's firmware must be loaded first (psp_hw_start)")
        if tmr.buf_size < TMR_BYTES:
            raise Refused(f"{tmr.buf_size} bytes are less than the {TMR_BYTES} that the TOC asks for (psp_tmr_init)")
        if start % psp.PSP_TMR_ALIGNMENT or not 0 <= start <= state["reserved start"] - tmr.buf_size:
            raise Refused(f"{start + FB_BASE:#x} is not free VRAM, aligned to 1 MiB (psp_tmr_init)")
        if not tmr.bitfield.virt_phy_addr or tmr.system_phy_addr_hi << WORD_BITS | tmr.system_phy_addr_lo != start:
            raise Refused(f"it needs virt_phy_addr, and {start:#x} as its physical address (psp_prep_tmr_cmd_buf)")
        state["tmr start"], state["tmr end"] = start, start + tmr.buf_size
        self._protection_changed()

    def _destroy_tmr(self, command: Command) -> None:
        """The graphics firmware lies in it, so the engines cannot start again."""
        self._state["tmr start"] = self._state["tmr end"] = self._state["autoloaded"] = 0
        for name in REQUIRED_FIRMWARE[self._core.asic.generation]:
            self._state[f"loaded {name}"] = 0

    def _load_firmware(self, command: Command) -> None:
        load, state = command.cmd.cmd_load_ip_fw, self._state
        name = _name_of("GFX_FW_TYPE_", load.fw_type)
        try:
            if name.startswith("0x") or name in ("NONE", "MAX"):
                raise Refused("there is no such type (psp_gfx_fw_type)")
            if name == "SMU" and not self._smu.accepts_firmware:
                raise Refused(NEEDS_RESET)
            if name.startswith(_AUTOLOADED):
                self._check_ready_for_graphics()
            address = load.fw_phy_addr_hi << WORD_BITS | load.fw_phy_addr_lo
            header = self._accept(name, (name,), address, load.fw_size)
        except Refused as refusal:
            raise Refused(f"{name}: {refusal}") from None
        if name == "SMU":
            self._smu.start(header.version)
        else:
            place = FB_BASE + (state["tmr start"] if state["tmr end"] else state["reserved start"])
            command.resp.fw_addr_hi, command.resp.fw_addr_lo = place >> WORD_BITS, place & ALL_ONES

    def _check_ready_for_graphics(self) -> None:
        state = self._state
        if state["autoloaded"]:
            raise Refused(f"the RLC has loaded its firmware already; {NEEDS_RESET}")
        if not state["toc loaded"]:
            raise Refused("the TOC must be loaded first (psp_tmr_init)")
        if not self._smu.running:
            raise Refused("the SMU's firmware must be loaded first (psp_load_non_psp_fw)")
        if not (state["tmr end"] or self._core.asic.boot_time_tmr):
            raise Refused("there is no trusted memory region to put it in (psp_tmr_load)")

    def _autoload(self, command: Command) -> None:
        self._check_ready_for_graphics()
        required = REQUIRED_FIRMWARE[self._core.asic.generation]
        if missing := [name for name in required if not self._state[f"loaded {name}"]]:
            raise Refused(f"{', '.join(missing)} must be loaded first (psp_load_non_psp_fw)")
        self._state["autoloaded"] = 1

    def _report_reserve(self, command: Command) -> None:
        info, start = command.resp.uresp.fw_reserve_info, self._state["reserved start"]
        info.reserve_base_address_hi, info.reserve_base_address_lo = start >> WORD_BITS, start & ALL_ONES
        info.reserve_size = self._core.vram.size - start


def _name_of(prefix: str, value: int) -> str:
    names = (name for name, constant in vars(psp).items() if name.startswith(prefix) and constant == value)
    return next(names, f"{value:#x}").removeprefix(prefix)


def _check_aligned(what: str, address: int) -> None:
    if address % PAGE_BYTES:
        raise Refused(f"{what} at {address:#x} is not aligned to 4 KiB (psp_gfx_if.h)")
