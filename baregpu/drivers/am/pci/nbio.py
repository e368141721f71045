"""The bus interface: doorbells, and the way to flush HDP (soc21.c, nbio_v4_3.c, nbif_v6_3_1.c)."""

from baregpu.autogen import amd_doorbell
from baregpu.core.registers import WORD_BYTES
from baregpu.drivers.am.pci.chip import HDP_MEMORY_FLUSH, Chip

WORDS_PER_DOORBELL = 2
DOORBELL_BYTES = WORDS_PER_DOORBELL * WORD_BYTES
FIRST_COPY_DOORBELL = amd_doorbell.AMDGPU_NAVI10_DOORBELL_sDMA_ENGINE0
DOORBELLS_PER_COPY_ENGINE = amd_doorbell.AMDGPU_NAVI10_DOORBELL_sDMA_ENGINE1 - FIRST_COPY_DOORBELL
GRAPHICS_ADDRESS_BITS = 3
COMMAND_PROCESSOR_PORTS = {0: 0x3, 3: 0x6}
"""Each port, and the bus id that it sends to."""
COPY_PORT, COPY_BUS_ID = 2, 0xE


class Nbio:
    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._registers = chip.block("NBIF")

    def set_up(self) -> None:
        """soc21_common_hw_init, but for ASPM, which stays off."""
        self._registers.update("RCC_DEV0_EPF2_STRAP2", STRAP_NO_SOFT_RESET_DEV0_F2=0)
        hole = HDP_MEMORY_FLUSH.offset * WORD_BYTES
        self._registers.write("BIF_BX0_REMAP_HDP_MEM_FLUSH_CNTL", hole)
        self._registers.write("BIF_BX0_REMAP_HDP_REG_FLUSH_CNTL", hole + WORD_BYTES)

    def open_doorbells(self) -> None:
        self._registers.update("RCC_DEV0_EPF0_RCC_DOORBELL_APER_EN", BIF_DOORBELL_APER_EN=1)
        self._registers.wait_for("RCC_DEV0_EPF0_RCC_DOORBELL_APER_EN", "opening the doorbells", BIF_DOORBELL_APER_EN=1)

    def route_doorbells(self) -> None:
        """nbio_v4_3_gc_doorbell_init, nbio_v4_3_sdma_doorbell_range."""
        for port, bus_id in COMMAND_PROCESSOR_PORTS.items():
            self._route(port, AWID=bus_id)
        count = DOORBELLS_PER_COPY_ENGINE * self._chip.discovery.copy_engines
        start, size = FIRST_COPY_DOORBELL * WORDS_PER_DOORBELL, count * WORDS_PER_DOORBELL
        self._route(COPY_PORT, AWID=COPY_BUS_ID, RANGE_OFFSET=start, RANGE_SIZE=size)

    def prepare_interrupts(self, dummy_page: int) -> None:
        """nbio_v4_3_ih_control."""
        # The register ends at bit 39. With MSI, the read that it is for never happens.
        self._registers.write("BIF_BX0_INTERRUPT_CNTL2", (dummy_page >> 8) & 0xFFFFFFFF)
        self._registers.update("BIF_BX0_INTERRUPT_CNTL", IH_DUMMY_RD_OVERRIDE=0, IH_REQ_NONSNOOP_EN=0)

    def report(self) -> list[str]:
        ports = [self._port(port) for port in (*COMMAND_PROCESSOR_PORTS, COPY_PORT)]
        return self._registers.status("RCC_DEV0_EPF0_RCC_DOORBELL_APER_EN", "BIF_BX0_BIF_DOORBELL_INT_CNTL", *ports)

    def _port(self, port: int) -> str:
        return f"{self._chip.family.doorbell_prefix}S2A_DOORBELL_ENTRY_{port}_CTRL"

    def _route(self, port: int, **fields: int) -> None:
        fields |= {"ENABLE": 1, "AWADDR_31_28_VALUE": GRAPHICS_ADDRESS_BITS}
        self._registers.write(self._port(port), **{f"S2A_DOORBELL_PORT{port}_{k}": v for k, v in fields.items()})
