"""AMD's and NVIDIA's real firmware, from Debian. It stays in the cache folder."""

from tools.autogen.debian import Package, unpack

FIRMWARE = Package(
    "firmware-amd-graphics",
    "trixie",
    "20250410-2",
    "22fa89a699044d92e54c9a3b6d737da4f474245fa2001d3cbc039b74d56ac933",
    files=("usr/lib/firmware/amdgpu",),
    component="non-free-firmware",
)
NVIDIA_FIRMWARE = Package(
    "firmware-nvidia-graphics",
    "sid",
    "20260916-1",
    "438dea065c930a4626c9cb711635149507471307f9d7ede9b981c61f963e0d68",
    files=tuple(f"usr/lib/firmware/nvidia/{chip}/gsp" for chip in ("ga102", "ad102", "gh100", "gb202")),
    component="non-free-firmware",
)


def firmware_folder(package=FIRMWARE):
    """What a Debian machine has as /lib/firmware."""
    return unpack(package, or_newer=True) / "usr/lib/firmware"
