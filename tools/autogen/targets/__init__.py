"""Every generated module, by its name."""

from tools.autogen.targets import (
    adreno,
    adreno_code,
    amd_boot,
    amd_code,
    amd_packets,
    amd_registers,
    kgsl,
    linux,
    nvidia_classes,
    nvidia_gsp,
    nvidia_registers,
    nvidia_rm,
)

TARGETS = linux.TARGETS | amd_packets.TARGETS | amd_registers.TARGETS | amd_boot.TARGETS | amd_code.TARGETS
TARGETS |= nvidia_rm.TARGETS | nvidia_classes.TARGETS | nvidia_registers.TARGETS | nvidia_gsp.TARGETS
TARGETS |= kgsl.TARGETS
TARGETS |= adreno.TARGETS | adreno_code.TARGETS
