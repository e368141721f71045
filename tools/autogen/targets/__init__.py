"""Every generated module, by its name."""

from tools.autogen.targets import amd_boot, amd_code, amd_packets, amd_registers, linux, nvidia_classes, nvidia_rm

TARGETS = linux.TARGETS | amd_packets.TARGETS | amd_registers.TARGETS | amd_boot.TARGETS | amd_code.TARGETS
TARGETS |= nvidia_rm.TARGETS | nvidia_classes.TARGETS
