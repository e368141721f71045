"""What the driver shows under /proc and /sys (nv-procfs.c)."""

from collections.abc import Sequence

from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.nv.card import VENDOR_ID
from baregpu.mockgpu.nvrm.gpu import HOPPER, Gpu
from baregpu.mockgpu.pci.config import Identity
from baregpu.mockgpu.pci.kernel import publish_held_card
from baregpu.mockgpu.spec import Options

FOLDER = "/proc/driver/nvidia"
VGA_CONTROLLER, HEADLESS_CONTROLLER = 0x030000, 0x030200
REVISION = 0xA1
FIRST_INTERRUPT = 130


def title(version: str) -> str:
    return f"NVIDIA UNIX Open Kernel Module for x86_64  {version}  Release Build"


def publish(host: MockHost, gpus: Sequence[Gpu], options: Options) -> None:
    settings = {"ModifyDeviceFiles": int(not options.container), "DeviceFileUID": 0, "DeviceFileMode": 0o666}
    host.add_text(f"{FOLDER}/params", "".join(f"{name}: {value}\n" for name, value in settings.items()))
    if options.container == "gvisor":
        return  # Its /proc has no more than this (nvproxy/procfs.go), and its /sys has no modules and no PCI devices.
    host.add_text(f"{FOLDER}/version", f"NVRM version: {title(options.nvidia)}\nGCC version:  gcc version 12.2.0\n")
    for module in ("nvidia", "nvidia_uvm") if options.uvm == "loaded" else ("nvidia",):
        host.add_text(f"/sys/module/{module}/version", f"{options.nvidia}\n")
        host.add_text(f"/sys/module/{module}/initstate", "live\n")
    for gpu in gpus:
        kind = HEADLESS_CONTROLLER if gpu.card.architecture == HOPPER else VGA_CONTROLLER
        who = Identity(VENDOR_ID, gpu.card.device_id, kind, REVISION, VENDOR_ID)
        publish_held_card(host, gpu.place, who, {0: gpu.registers, 1: gpu.bar1})
        if not gpu.hidden:
            host.add_text(f"{FOLDER}/gpus/{gpu.pci_address}/information", _information(gpu, options.nvidia))


def _information(gpu: Gpu, version: str) -> str:
    return (
        f"Model: \t\t {gpu.card.name}\n"
        f"IRQ:   \t\t {FIRST_INTERRUPT + gpu.minor}\n"
        f"GPU UUID: \t {gpu.uuid_text}\n"
        "Bus Type: \t PCIe\n"
        f"Bus Location: \t {gpu.pci_address}\n"
        f"Device Minor: \t {gpu.minor}\n"
        f"GPU Firmware: \t {version}\n"
        "GPU Excluded:\t No\n"
    )
