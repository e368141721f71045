"""Small VBIOS and firmware images, in shapes that the mock card does not offer. Their filling is mostly zeros."""

import hashlib
import struct
import zlib

from baregpu.drivers.nv.pci.images import vbios
from baregpu.drivers.nv.pci.images.blob import Blob, Origin

CODE, DATA = 0x200, 0x400
"""The sizes of FWSEC's and of a booter's parts."""
INTERFACE, MAPPER, ARGUMENTS, SIGNATURE = 0x10, 0x40, 0x100, 0x200
"""Places in the data."""
BIT, FALCON_TABLE, DESCRIPTOR = 0x1B0, 0x80, 0x100


def blob(data):
    return Blob(Origin("the file", "get another"), memoryview(data))


def laid_out(size, parts):
    data = bytearray(size)
    for offset, content in parts.items():
        data[offset : offset + len(content)] = content
    return bytes(data)


def words(*values):
    return struct.pack(f"<{len(values)}I", *values)


def signature(number):
    return bytes([0xA0 + number]).ljust(384, b"\0")


def rom_image(kind, size, parts=(), last=False, extension=True):
    """With NVIDIA's extension, the standard header says that this is the last image, as on a real card."""
    hidden = kind == 0xE0
    data = struct.pack(
        "<4s6xH4xH2xBB", b"NPDS" if hidden else b"PCIR", 24, size // 512, kind, 0x80 * (last or extension)
    )
    own = {0x40: struct.pack("<4sHHHB", b"NPDE", 0x101, 20, size // 512, 0x80 * last)} if extension else {}
    return laid_out(size, {0: b"VN" if hidden else b"\x55\xaa", 0x18: b"\x20", 0x20: data, **own, **dict(parts)})


def fwsec(version=3, fuse_versions=0b1010, mapper_id=4):
    count = fuse_versions.bit_count()
    descriptor = struct.pack("<BBH", 1, version, 44 + 384 * count)
    descriptor += words(CODE + DATA, SIGNATURE, INTERFACE, 0, CODE, 0, 0, DATA - 8)
    descriptor += struct.pack("<HBBHH", 0x400, 9, count, fuse_versions, 0)
    interface = bytes([1, 4, 8, 2]) + words(5, 0x30, mapper_id, MAPPER)
    data = laid_out(DATA, {INTERFACE: interface, MAPPER: b"DMAP" + words(0x400003, ARGUMENTS, 0x40)})
    return descriptor + b"".join(map(signature, range(count))) + b"code".ljust(CODE, b"\0") + data


def rom(efi=0x600, token_size=6, bit=BIT, notebook=False, application=0x85, **program):
    base = 0x800
    header = b"\xff\xb8BIT\0\0\1" + bytes([12, token_size, 3])
    tokens = ((0x32, 1, 4, 0x310), (0x42, 2, 37, 0x300), (0x70, 2, 4, 0x308))
    table = header + bytes([-sum(header) % 256])
    table += b"".join(struct.pack("<BBHH", *token).ljust(token_size, b"\0") for token in tokens)
    decoy = header + b"\1"
    first = {0x100: decoy, bit: table, 0x300: words(0x95021800) + b"\x3c", 0x308: words(base + FALCON_TABLE)}
    programs = bytes([1, 6, 6, 2, 3, 44]) + struct.pack(
        "<BBIBBI", 0x45, 7, 0, application, 7, base + 0x200 + DESCRIPTOR
    )
    images = [
        rom_image(0, base, first),
        rom_image(3, efi) if efi else b"",
        rom_image(0xE0, 0x200, {FALCON_TABLE: programs}),
        rom_image(0xE0, 0xC00, {DESCRIPTOR: fwsec(**program)}, last=not notebook),
        rom_image(0x70, 0x200, extension=False) if notebook else b"",
    ]
    return b"".join(images)


def behind_ifr(version, images):
    start = 0x1400
    header = {0: b"NVGI" + struct.pack("<xBHI", version, 0x20, 0x40)}
    pointers = {0x40: words(0x100), 0x1100: b"RFRD" + words(0, start)} if version == 3 else {0x24: words(start)}
    return laid_out(start, header | pointers) + images


def parse_rom(flash, reads=None):
    """Erased flash reads as ones."""

    def read(offset, size):
        assert offset % 4 == size % 4 == 0 and 0 <= offset <= offset + size <= 1 << 20
        if reads is not None:
            reads.append(size)
        return flash[offset : offset + size].ljust(size, b"\xff")

    return vbios.parse(read)


def container(header, payload):
    return words(0x10DE, 1, 0, 24, 24 + len(header), len(payload)) + header + payload


def booter(count=3, newest=2, engine=1):
    numbers = 60 + 384 * count
    header = words(60, 384 * count, numbers, numbers + 4, numbers + 8, 12, numbers + 20, numbers + 24, 36)
    header += b"".join(map(signature, range(count))) + words(0x100 + CODE + SIGNATURE, 0, newest, engine, 3, count)
    header += words(0, 0x100, 0x100 + CODE, DATA, 1, 0x100, CODE, 0x100, 0)
    return container(header, laid_out(0x100 + CODE + DATA, {0x100: b"code", 0x100 + CODE: b"data"}))


def bootloader():
    return container(
        words(5, 0, 0, 0, 0, 0, 0, 7, 0, 0x80, 0x80, 0x100, 0x180, 0x200) + bytes(28), b"boot".ljust(0x400, b"\0")
    )


def elf(bits, sections):
    """The 32-bit kind has checksums, as the FMC's file has."""
    row = struct.Struct("<10I" if bits == 32 else "<IIQQQQIIQQ")
    names = b"\0.shstrtab\0" + b"".join(name.encode() + b"\0" for name in sections)
    body, table = b"", bytes(row.size)
    for name, data in ({".shstrtab": names} | sections).items():
        place = names.index(b"\0" + name.encode() + b"\0") + 1
        table += row.pack(place, 1, 0, 0, 64 + len(body), len(data), 0, zlib.crc32(data) * (bits == 32), 1, 0)
        body += data
    layout = "<7s25xI10x3H12x" if bits == 32 else "<7s33xQ10x3H"
    magic = b"\x7fELF" + bytes([bits // 32, 1, 1])
    return struct.pack(layout, magic, 64 + len(body), row.size, len(sections) + 2, 1) + body + table


def gsp(version=b"570.144", families=("ga10x", "ad10x", "gh100", "gb20x")):
    signatures = {f".fwsignature_{family}": family.encode() for family in families}
    return elf(64, {".fwimage": b"image".ljust(4096, b"\0"), ".fwversion": version + b"\0", **signatures})


def fmc(key_bytes=97, signature_bytes=96, image=b"fmc"):
    parts = {"hash": hashlib.sha384(b"fmc").digest(), "signature": b"s" * signature_bytes}
    return elf(32, parts | {"publickey": b"k" * key_bytes, "image": image})
