"""Firmware files, found where Linux finds them (drivers/base/firmware_loader/main.c)."""

import io
import lzma
from collections.abc import Callable
from typing import NamedTuple

from baregpu.core.errors import DeviceUnavailable
from baregpu.core.units import MIB, format_bytes
from baregpu.host.interface import Host

ROOT = "/lib/firmware"
CUSTOM_FOLDER = "/sys/module/firmware_class/parameters/path"
KERNEL_RELEASE = "/proc/sys/kernel/osrelease"
MAX_BYTES = 128 * MIB
"""Of a file, and of what it unpacks to. The largest that a GPU needs, NVIDIA's GSP, has about 60 MiB."""
MAX_WINDOW_BYTES = 256 * MIB
ZSTD_STEP_BYTES = 1024
"""The decoder that tells a frame that was cut short has no limit of its own. This much unpacks to 32 MiB at most."""
OLDEST_RELEASES = {"nvidia": "20250613"}
DEBIAN_PACKAGES = {"amdgpu": "firmware-amd-graphics", "nvidia": "firmware-nvidia-graphics"}


class Firmware(NamedTuple):
    path: str
    """The file that it came from, for messages."""
    data: bytes


def find(host: Host, name: str) -> str | None:
    """The file that holds `name`, such as "amdgpu/psp_13_0_0_sos.bin". A plain one in any folder comes first."""
    searched = folders(host)
    paths = (f"{folder}/{name}{suffix}" for suffix in ("", *_UNPACKERS) for folder in searched)
    return next(filter(host.exists, paths), None)


def load(host: Host, name: str) -> Firmware:
    """Read and unpack `name`. DeviceUnavailable names the file and the package that has it."""
    path = find(host, name)
    if path is None:
        raise DeviceUnavailable(f"the firmware {name} is not in {ROOT}, plain, .zst or .xz; {remedy(name)}")
    try:
        data = host.read_bytes(path, MAX_BYTES + 1)
    except OSError as error:
        raise DeviceUnavailable(f"the firmware {path} cannot be read ({error.strerror}); {remedy(name)}") from None
    unpack = _UNPACKERS.get(path.rpartition(name)[2])
    if unpack and len(data) <= MAX_BYTES:
        try:
            data = unpack(data)
        except ValueError as error:
            raise DeviceUnavailable(f"the firmware {path} cannot be unpacked ({error}); {remedy(name)}") from None
    if len(data) > MAX_BYTES:
        raise DeviceUnavailable(f"the firmware {path} is larger than {format_bytes(MAX_BYTES)}; {remedy(name)}")
    return Firmware(path, data)


def remedy(name: str) -> str:
    """How to get a sound copy of `name`: the end of any message about a missing or bad file."""
    vendor = name.partition("/")[0]
    package = DEBIAN_PACKAGES.get(vendor, "firmware-misc-nonfree")
    release = f", {OLDEST_RELEASES[vendor]} or later" if vendor in OLDEST_RELEASES else ""
    return f"install, update or reinstall the package linux-firmware{release} (on Debian: `sudo apt install {package}`)"


def folders(host: Host) -> list[str]:
    custom, release = host.optional_text(CUSTOM_FOLDER), host.optional_text(KERNEL_RELEASE)
    usual = [f"{ROOT}/updates/{release}", f"{ROOT}/updates", f"{ROOT}/{release}", ROOT]
    return list(dict.fromkeys(folder.rstrip("/") for folder in (custom, *usual) if folder))


def _unpack_zstd(packed: bytes) -> bytes:
    import zstandard

    frame = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES).decompressobj()
    unpacked = io.BytesIO()
    try:
        for start in range(0, len(packed), ZSTD_STEP_BYTES):
            unpacked.write(frame.decompress(packed[start : start + ZSTD_STEP_BYTES]))
            if frame.eof or unpacked.tell() > MAX_BYTES:
                return unpacked.getvalue()
    except zstandard.ZstdError as error:
        raise ValueError(error) from None
    raise ValueError("it is truncated")


def _unpack_xz(packed: bytes) -> bytes:
    decoder = lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=MAX_WINDOW_BYTES)
    try:
        data = decoder.decompress(packed, MAX_BYTES + 1)
    except lzma.LZMAError as error:
        raise ValueError(error) from None
    if len(data) <= MAX_BYTES and not decoder.eof:
        raise ValueError("it is truncated")
    return data


_UNPACKERS: dict[str, Callable[[bytes], bytes]] = {".zst": _unpack_zstd, ".xz": _unpack_xz}
