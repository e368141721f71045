"""/lib/firmware: the cards' stand-in files, or a real folder."""

import errno
import lzma
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from baregpu.host.linux import LinuxHost
from baregpu.mockgpu.host import Mount, path_error
from baregpu.mockgpu.pci.device import PciDevice
from baregpu.mockgpu.spec import FIRMWARE_VARIANTS


def firmware_mount(devices: Sequence[PciDevice], variant: str | None) -> Mount:
    return _RealFolder(variant) if variant and variant not in FIRMWARE_VARIANTS else _StandIns(devices, variant)


class _StandIns(Mount):
    def __init__(self, devices: Sequence[PciDevice], variant: str | None) -> None:
        self._devices = () if variant == "missing" else devices
        self._variant = variant

    @cached_property
    def _files(self) -> Mapping[str, Callable[[], bytes]]:
        suffix = f".{self._variant}" if self._variant in ("zst", "xz") else ""
        return {name + suffix: make for device in self._devices for name, make in device.firmware_files().items()}

    def exists(self, name: str) -> bool:
        return not name or name in self._files or bool(self._below(name))

    def list_dir(self, name: str) -> list[str]:
        if name and not self._below(name):
            raise path_error(errno.ENOTDIR if name in self._files else errno.ENOENT, name)
        return self._below(name)

    def read_bytes(self, name: str, limit: int) -> bytes:
        if name not in self._files:
            raise path_error(errno.EISDIR if self.exists(name) else errno.ENOENT, name)
        data = self._files[name]()
        if self._variant == "truncated":
            data = data[: len(data) // 2]
        elif self._variant == "xz":
            data = lzma.compress(data, check=lzma.CHECK_CRC32, preset=0)
        elif self._variant == "zst":
            import zstandard

            data = zstandard.compress(data)
        return data[:limit]

    def _below(self, folder: str) -> list[str]:
        prefix = folder and f"{folder}/"
        return list({name.removeprefix(prefix).partition("/")[0] for name in self._files if name.startswith(prefix)})


class _RealFolder(Mount):
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def exists(self, name: str) -> bool:
        return os.path.exists(os.path.join(self._folder, name))

    def list_dir(self, name: str) -> list[str]:
        return os.listdir(os.path.join(self._folder, name))

    def read_bytes(self, name: str, limit: int) -> bytes:
        return LinuxHost().read_bytes(os.path.join(self._folder, name), limit)
