"""Every generated module, by its name."""

from tools.autogen.targets import amd_boot, amd_code, amd_packets, amd_registers, linux

TARGETS = linux.TARGETS | amd_packets.TARGETS | amd_registers.TARGETS | amd_boot.TARGETS | amd_code.TARGETS
