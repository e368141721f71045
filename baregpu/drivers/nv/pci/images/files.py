"""A chip's firmware files, all found and checked before the card is touched."""

import hashlib
from typing import NamedTuple

from baregpu.drivers.nv.pci.images import formats
from baregpu.drivers.nv.pci.images.blob import Blob, Origin
from baregpu.drivers.nv.pci.images.program import FalconProgram
from baregpu.host import firmware
from baregpu.host.interface import Host


class Family(NamedTuple):
    folder: str
    """linux-firmware links the folders of a family's other chips to this one."""
    signature: str
    """Names its section of the GSP's file."""
    fmc_sizes: tuple[int, int] | None = None
    """Of the public key and the signature, if an FSP boots it: RSA-3072 or ECDSA on P-384."""


FAMILIES = {
    "ga10": Family("ga102", "ga10x"),
    "ad10": Family("ad102", "ad10x"),
    "gh10": Family("gh100", "gh100", (384, 384)),
    "gb20": Family("gb202", "gb20x", (97, 96)),
}
"""By a chip's name, less its last digit."""

RELEASED = {
    "4497e3eff7e95c77": ("ga102", "booter_load"),
    "8e63db5b78d7d3e3": ("ga102", "booter_unload"),
    "82428f532240727e": ("ga102", "bootloader"),
    "8b293e19b637c5e2": ("ad102", "booter_load"),
    "975b85a14ded8e43": ("ad102", "booter_unload"),
    "65ab2e6b6e0fca95": ("ad102", "bootloader"),
    "2176e42f05729ac4": ("gh100", "bootloader"),
    "f3ce25f3897c860e": ("gh100", "fmc"),
    "d40b48e431d1707d": ("gb202", "bootloader"),
    "cb59a35c1d4bd127": ("gb202", "fmc"),
}
"""How the SHA-256 of NVIDIA's small files starts. Nothing in them names a chip, so only this tells a misplaced one."""


class Booters(NamedTuple):
    load: FalconProgram
    unload: FalconProgram


class Firmware:
    """Once this exists, only a signature that the card rejects can make a file stop the boot."""

    def __init__(self, host: Host, chip: str) -> None:
        """`chip` is a name such as "AD102"."""
        self._host = host
        self._family = family = FAMILIES[chip.lower()[:-1]]
        self._sizes: dict[str, int] = {}
        self.booters: Booters | None = None
        self.fmc: formats.Fmc | None = None
        if family.fmc_sizes:
            self.fmc = formats.parse_fmc(self._open("fmc"), *family.fmc_sizes)
        else:
            self.booters = Booters(*(formats.parse_booter(self._open(f"booter_{job}")) for job in Booters._fields))
        self.bootloader = formats.parse_bootloader(self._open("bootloader"))
        self.gsp = formats.parse_gsp(self._open("gsp"), family.signature)

    def report(self) -> list[str]:
        return [f"{path}: {size} bytes" for path, size in self._sizes.items()]

    def _open(self, part: str) -> Blob:
        name = file_name(self._family.folder, part)
        path, data = firmware.load(self._host, name)
        self._sizes[path] = len(data)
        origin = Origin(f"the firmware {path}", firmware.remedy(name))
        if len(data) <= formats.MAX_SMALL_IMAGE_BYTES:
            released = RELEASED.get(hashlib.sha256(data).hexdigest()[:16])
            if released and file_name(*released) != name:
                raise origin.refusal(f"is a copy of {file_name(*released)}")
        return Blob(origin, memoryview(data))


def file_name(folder: str, part: str) -> str:
    return f"nvidia/{folder}/gsp/{part}-{formats.VERSION}.bin"
