"""AMD's real firmware, from Debian. It stays in the cache folder."""

from tools.autogen.debian import Package, unpack

FIRMWARE = Package(
    "firmware-amd-graphics",
    "trixie",
    "20250410-2",
    "22fa89a699044d92e54c9a3b6d737da4f474245fa2001d3cbc039b74d56ac933",
    files=("usr/lib/firmware/amdgpu",),
    component="non-free-firmware",
)


def firmware_folder():
    """What a Debian machine has as /lib/firmware."""
    return unpack(FIRMWARE, or_newer=True) / "usr/lib/firmware"
