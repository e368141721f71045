"""What KGSL shows in sysfs (kgsl_pwrctrl.c, adreno_sysfs.c, adreno_dispatch.c). The readings are fixed."""

from collections.abc import Callable

from baregpu.core.units import KIB
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.kgsl import board
from baregpu.mockgpu.kgsl.board import Board
from baregpu.mockgpu.kgsl.dispatcher import MAX_IN_FLIGHT, MAX_QUEUED

FOLDER = "/sys/class/kgsl"
HERTZ = 1_000_000
MILLIDEGREES = 41_300
HALT_ON_PAGE_FAULT = 1 << 1


def publish(host: MockHost, machine: Board, allocated_bytes: Callable[[], int]) -> None:
    clocks = board.CLOCKS_MHZ
    attributes = {
        "gpu_model": machine.model,
        "temp": MILLIDEGREES,
        "gpuclk": clocks[board.INITIAL_POWER_LEVEL] * HERTZ,
        "clock_mhz": clocks[board.INITIAL_POWER_LEVEL],
        "max_gpuclk": max(clocks) * HERTZ,
        "max_clock_mhz": max(clocks),
        "min_clock_mhz": min(clocks),
        "gpu_available_frequencies": "".join(f"{clock * HERTZ} " for clock in clocks),
        "freq_table_mhz": "".join(f"{clock} " for clock in clocks),
        "gpu_busy_percentage": "0 %",
        "idle_timer": board.IDLE_MILLISECONDS,
        "preemption": 0,
        "ft_long_ib_detect": 1,
        "ft_pagefault_policy": f"0x{HALT_ON_PAGE_FAULT * machine.halts_on_page_fault:X}",
        "dispatch/inflight": MAX_IN_FLIGHT,
        "dispatch/context_drawqueue_size": MAX_QUEUED,
        "dispatch/drawobj_timeout": round(machine.command_seconds * 1e3),
    }
    for name, value in attributes.items():
        host.add_text(f"{FOLDER}/kgsl-3d0/{name}", f"{value}\n")
    host.add_text(f"{FOLDER}/kgsl/page_alloc", lambda: f"{allocated_bytes()}\n")

    def meminfo() -> str:
        free = machine.memory_bytes - allocated_bytes()
        sizes = {"MemTotal:": machine.memory_bytes, "MemFree:": free, "MemAvailable:": free}
        return "".join(f"{label:16}{size // KIB:8} kB\n" for label, size in sizes.items())

    host.add_text("/proc/meminfo", meminfo)
