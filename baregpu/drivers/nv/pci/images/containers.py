"""The two kinds of firmware file: nouveau's own container (include/nvfw/fw.h), and ELF as a list of named parts."""

from typing import NamedTuple

from baregpu.autogen import nv_gsp
from baregpu.drivers.nv.pci.images.blob import Blob

CONTAINER_MAGIC = 0x10DE
ELF_MAGIC = b"\x7fELF"
LITTLE_ENDIAN = 1
ELF_LAYOUTS = {1: ("32xI10xHHH", "II8xII4xI"), 2: ("40xQ10xHHH", "II16xQQ4xI")}
"""By class, 32 or 64 bits: what is read of the file's header and of a section's."""
NO_CONTENT = (0, 8)  # SHT_NULL, SHT_NOBITS
MAX_SECTIONS = 256
MAX_NAME_BYTES = 64


class Section(NamedTuple):
    data: memoryview
    info: int


def open_container(file: Blob) -> tuple[int, Blob]:
    """Where the header of its content starts, and the payload. The size that it states for itself is rounded up."""
    header = file.record("header", nv_gsp.nvfw_bin_hdr)
    if header.bin_magic != CONTAINER_MAGIC:
        raise file.origin.refusal(f"is not NVIDIA's: it starts with {header.bin_magic:#x}, not {CONTAINER_MAGIC:#x}")
    return header.header_offset, file.part("payload", header.data_offset, header.data_size)


def elf_sections(file: Blob) -> dict[str, Section]:
    """Views of the file: pyelftools would copy the GSP's 60 MiB."""
    elf_class, byte_order = file.numbers("ELF header", "4xBB")
    if file.data[:4] != ELF_MAGIC or elf_class not in ELF_LAYOUTS or byte_order != LITTLE_ENDIAN:
        raise file.origin.refusal("is not a little-endian ELF file")
    header, layout = ELF_LAYOUTS[elf_class]
    start, stride, count, names_index = file.numbers("ELF header", header)
    if count > MAX_SECTIONS:
        raise file.origin.refusal(f"has {count} sections, more than {MAX_SECTIONS}")
    if names_index >= count:
        raise file.origin.refusal("is damaged: its sections have no names")
    rows = [row.numbers("section header", layout) for row in file.rows("table of sections", start, stride, count)]
    names = file.part("table of names", *rows[names_index][2:4]).data
    sections: dict[str, Section] = {}
    for name_offset, kind, offset, size, info in rows:
        if kind not in NO_CONTENT:
            name = text(names[name_offset:])
            sections.setdefault(name, Section(file.part(f"section {name!r}", offset, size).data, info))
    return sections


def text(data: memoryview) -> str:
    return bytes(data[:MAX_NAME_BYTES]).partition(b"\0")[0].decode("ascii", "replace")
