"""Boots the mock NVIDIA card by hand, with raw addresses in nova-core's order. It shares nothing with the driver."""

import struct

from baregpu.autogen.nv_gsp import GspFwWprMeta
from baregpu.host.pci.claim import claim
from baregpu.host.pci.sysfs import describe

PAGE, MIB = 4096, 1 << 20
GSP, SEC2, FSP = 0x110000, 0x840000, 0x8F2000
MAILBOX0, MAILBOX1, HWCFG2, CPUCTL, RISCV_CPUCTL = 0x40, 0x44, 0xF4, 0x100, 0x1388
WPR2_LO, WPR2_HI = 0x1FA824, 0x1FA828
NAMES = {"sm_86": "ga102", "sm_89": "ad102", "sm_90": "gh100", "sm_120": "gb202"}
SIGNATURES = {"sm_86": "ga10x", "sm_89": "ad10x", "sm_90": "gh100", "sm_120": "gb20x"}
PROGRESS = {"sm_90": 0x200BC, "sm_120": 0xAD00BC}
POLLS = 10


class Stuck(Exception):
    """A register never showed what was waited for."""


class Firmware:
    """Stands for GSP-RM, for tests that end where it begins."""

    handover = None

    def start(self, handover):
        self.handover = handover

    def stop(self):
        self.handover = None


def words(data, offset, count):
    return struct.unpack_from(f"<{count}I", data, offset)


def sections(elf):
    wide = elf[4] == 2
    (table,), (size, count, strings) = (
        words(elf, 0x28 if wide else 0x20, 1),
        struct.unpack_from("<3H", elf, 58 if wide else 46),
    )
    found = [struct.unpack_from("<I20xQQ" if wide else "<I12xII", elf, table + size * i) for i in range(count)]
    names = elf[found[strings][1] :]
    return {names[name : names.index(0, name)].decode(): elf[at : at + length] for name, at, length in found}


class Rig:
    """`skip` names steps to leave out. `changes` replaces values by name: a number, or a function of the right one."""

    def __init__(self, host, chip, *, skip=(), real_gsp=False, **changes):
        self.host, self.chip, self.skip, self.changes = host, chip, skip, changes
        self.card = host.cards[0]
        self.function = claim(host, describe(host, self.card.slot.address))
        self.function.set_bus_master(True)
        mmio = self.function.map_registers(0)
        self.read, self.write = mmio.read32, mmio.write32
        self.top, self.used_vram = self.card.vram.size, 0
        self.libos = self.place(bytes(PAGE))
        if not real_gsp:
            self.firmware = self.card.chip.processor.firmware = Firmware()

    @property
    def log(self):
        return "\n".join(self.host.kernel_log())

    @property
    def stages(self):
        return [entry.name for entry in self.card.journal if entry.kind == "stage"]

    def value(self, name, right):
        change = self.changes.get(name, right)
        return change(right) if callable(change) else change

    def poll(self, address, mask, wanted):
        if not any(self.read(address) & mask == wanted for _ in range(POLLS)):
            raise Stuck(hex(address))

    def pages(self, data):
        memory = self.function.allocate_dma(len(data))
        memory.mapping.view()[: len(data)] = data
        return [run.address + offset for run in memory.runs for offset in range(0, run.size, PAGE)]

    def place(self, data):
        """In contiguous bus addresses: the card's own BAR1 serves for more than a page, as it does for tinygrad."""
        if len(data) <= PAGE:
            return self.pages(data)[0]
        offset = self.used_vram = self.used_vram + MIB
        self.card.vram.write(offset, bytes(data))
        return self.card.config.bar_address(2 if self.chip == "sm_90" else 1) + offset

    def file(self, name):
        return self.host.read_bytes(f"/lib/firmware/nvidia/{NAMES[self.chip]}/gsp/{name}-570.144.bin", 1 << 27)

    def boot(self):
        if "wait for the card" not in self.skip:
            self.poll(PROGRESS.get(self.chip, 0x118234), 0xFF, 0xFF)
        if self.chip in PROGRESS:
            self.reply = self.chain_of_trust()
            self.wait_for_lockdown()
            return self
        if "frts" not in self.skip:
            self.fwsec(0x15)
        if "second reset" not in self.skip:
            self.reset(GSP)
        if "libos" not in self.skip:
            self.mail(GSP, self.libos)
        self.status = self.booter("booter_load", self.place(self.meta()))
        return self

    def mail(self, base, value):
        self.write(base + MAILBOX0, value & 0xFFFFFFFF)
        self.write(base + MAILBOX1, value >> 32)

    def reset(self, base):
        self.write(base + 0x3C0, 1)
        if "release" not in self.skip:
            self.write(base + 0x3C0, 0)
        if "scrubbing" not in self.skip:
            self.poll(base + HWCFG2, 1 << 12, 0)
        self.write(base + 0x1668, self.value("core", 0))

    def allow_dma(self, base):
        self.write(base + 0x624, 0x80)
        self.write(base + 0x10C, 0)

    def start(self, base):
        self.write(base + (0x130 if self.read(base + CPUCTL) & 0x40 else CPUCTL), 2)
        self.poll(base + CPUCTL, 0x10, 0x10)

    def dma(self, base, content, first, command):
        address = self.place(bytes(first) + content)
        self.write(base + 0x110, address >> 8 & 0xFFFFFFFF)
        self.write(base + 0x128, self.value("high base", address >> 40))
        for offset in range(0, len(content), 256):
            self.write(base + 0x114, offset)
            self.write(base + 0x11C, first + offset)
            self.write(base + 0x118, command)
        if "dma wait" not in self.skip:
            self.poll(base + 0x118, 2, 2)

    def pio(self, base, code, address, data):
        self.write(base + 0x180, 0x11000000)
        for index, word in enumerate(words(code, 0, len(code) // 4)):
            self.write(base + 0x188, address + 4 * index >> 8)
            self.write(base + 0x184, word)
        self.write(base + 0x1C0, 1 << 24)
        for word in words(data, 0, len(data) // 4):
            self.write(base + 0x1C4, word)

    def run(self, base, code, address, data, signed, mailbox):
        if "reset" not in self.skip:
            self.reset(base)
        if "no context" not in self.skip:
            self.allow_dma(base)
        self.write(base + 0x600, self.value("transcfg", 5))
        if self.changes.get("pio"):
            self.pio(base, code, address, data)
        else:
            self.dma(base, self.value("code", code), address, self.value("code command", 0x614))
            self.dma(base, self.value("data", bytes(data)), 0, 0x600)
        registers = {"paraaddr": 0x1210, "engine": 0x119C, "ucode": 0x1198, "algorithm": 0x1180, "bootvec": 0x104}
        for (name, offset), right in zip(registers.items(), (*signed, 1, address), strict=True):
            self.write(base + offset, self.value(name, right))
        self.mail(base, mailbox)
        self.start(base)
        return self.read(base + MAILBOX0)

    def fuse(self, first, ucode):
        return self.read(first + 4 * (ucode - 1)).bit_length()

    def find_fwsec(self):
        """The ROM without its EFI image, from FWSEC's descriptor on."""
        rom, at, last = b"", 0, False
        while not last:
            image = b"".join(self.read(0x300000 + at + i).to_bytes(4, "little") for i in range(0, 512, 4))
            data = image[0x18] | image[0x19] << 8
            blocks, last = struct.unpack_from("<HB", image, (data + image[data + 10] + 15 & ~15) + 8)
            if image[data + 0x14] != 3:
                rom += struct.pack(
                    f"<{blocks * 128}I", *map(self.read, range(0x300000 + at, 0x300000 + at + blocks * 512, 4))
                )
            at += blocks * 512
        bit = rom.index(b"\xff\xb8BIT\0")
        tokens = dict(struct.iter_unpack("<c3xH", rom[bit + 12 :][: 6 * rom[bit + 10]]))
        (table,) = words(rom, tokens[b"p"], 1)
        return rom[dict(struct.iter_unpack("<BxI", rom[table + 6 :][: 6 * rom[table + 3]]))[0x85] :]

    def fwsec(self, command):
        found = self.find_fwsec()
        header, _, pkc, interface, _, code_size, _, _, data_size = words(found, 0, 9)
        engine, ucode, _, versions = struct.unpack_from("<HBBH", found, 36)
        code, data = found[header >> 16 :][:code_size], bytearray(found[(header >> 16) + code_size :][:data_size])
        mapper = dict(struct.iter_unpack("<II", data[interface + 4 :][: 8 * data[interface + 3]]))[4]
        struct.pack_into("<I", data, mapper + 0x2C, self.value("command", command))
        region = self.value("frts", self.top - 2 * MIB) >> 12, 0x100, self.value("media", 2)
        struct.pack_into(
            "<11I", data, words(data, mapper + 8, 1)[0], 1, 24, 0, 0, 0, self.value("flags", 2), 1, 20, *region
        )
        index = self.value("fwsec signature", (versions & (1 << self.fuse(0x8241C0, ucode)) - 1).bit_count())
        data[pkc : pkc + 384] = found[44 + 384 * index :][:384]
        return self.run(GSP, code, 0, data, (pkc, engine, ucode), 0)

    def booter(self, name, mailbox):
        file = self.file(name)
        _, _, _, header, payload, _ = words(file, 0, 6)
        signatures, _, patch, _, meta, _, _, load = words(file, header, 8)
        newest, engine, ucode = words(file, meta, 3)
        _, _, data_at, data_size, _, code_at, code_size = words(file, load, 7)
        data, pkc = bytearray(file[payload + data_at :][:data_size]), words(file, patch, 1)[0] - data_at
        index = self.value("booter signature", newest - self.fuse(0x824140, ucode))
        data[pkc : pkc + 384] = file[signatures + 384 * index :][:384]
        return self.run(SEC2, file[payload + code_at :][:code_size], code_at, data, (pkc, engine, ucode), mailbox)

    def unload(self):
        self.fwsec(0x19)
        return self.booter("booter_unload", self.value("unload argument", 0xFF << 32 | 0xFF))

    def meta(self):
        gsp, loader = sections(self.file("gsp")), self.file("bootloader")
        image, signature = gsp[".fwimage"], gsp[".fwsignature_" + self.value("family", SIGNATURES[self.chip])]
        table = self.value("pages", self.pages(image))
        for _ in range(3):
            table = self.pages(struct.pack(f"<{len(table)}Q", *table))
        description, code = words(loader, 24, 14), loader[words(loader, 16, 1)[0] :]
        fields = {
            "magic": 0xDC3AAE21371A60B3, "revision": 1, "sysmemAddrOfRadix3Elf": table[0],
            "sizeOfRadix3Elf": len(image),
            "sysmemAddrOfBootloader": self.place(code), "sizeOfBootloader": len(code),
            "bootloaderManifestOffset": description[8], "bootloaderDataOffset": description[10],
            "bootloaderCodeOffset": description[12], "sysmemAddrOfSignature": self.place(signature),
            "sizeOfSignature": len(signature), "nonWprHeapSize": MIB, "gspFwHeapSize": 128 * MIB, "frtsSize": MIB,
            "vgaWorkspaceSize": MIB, "pmuReservedSize": 0,
        }  # fmt: skip
        if self.chip not in PROGRESS:
            boot = self.top - 2 * MIB - len(code) & -PAGE
            elf = boot - len(image) & -0x10000
            heap = elf - 128 * MIB & -MIB
            fields |= {
                "fbSize": self.top, "vgaWorkspaceOffset": self.top - MIB, "gspFwWprEnd": self.top - MIB,
                "frtsOffset": self.top - 2 * MIB, "bootBinOffset": boot, "gspFwOffset": elf, "gspFwHeapOffset": heap,
                "gspFwWprStart": heap - MIB, "nonWprHeapOffset": heap - 2 * MIB, "gspFwRsvdStart": heap - 2 * MIB,
            }  # fmt: skip
        return bytes(GspFwWprMeta(**{name: self.value(name, right) for name, right in fields.items()}))

    def chain_of_trust(self):
        fmc = {name: self.value(name, content) for name, content in sections(self.file("fmc")).items()}
        boot = 1, 256, self.place(self.meta()), self.value("rm boot", 1)
        parameters = struct.pack("<8xIIQ12xB3xI4xQ24x", *boot, 1, self.value("arguments", self.libos))
        frts = self.value("frts", 2 * MIB), MIB
        head = self.value("version", 1 + (self.chip == "sm_120")), 860, self.place(fmc["image"]), 0, 0, *frts
        keys = fmc["hash"], fmc["publickey"], fmc["signature"]
        return self.send(0x14, struct.pack("<HHQQIQI48s384s384sQ", *head, *keys, self.place(parameters)))

    def send(self, kind, payload):
        """Gives the reply's error code."""
        message = struct.pack("<I", kind << 24 | self.value("vendor", 0x10DE) << 8 | 0x7E) + payload
        step = self.value("packet", len(message))
        for number, start in enumerate(range(0, len(message), step)):
            header = (
                (start == 0) << 31 | (start + step >= len(message)) << 30 | self.value("sequence", number % 4) << 28
            )
            body = message[start : start + step]
            self.write(FSP + 0xAC0, 1 << 24)
            for word in (header, *words(body, 0, len(body) // 4)):
                self.write(FSP + 0xAC4, word)
            if "tail" not in self.skip:
                self.write(FSP + 0xC04, len(body))
            self.write(FSP + 0xC00, 0)
        self.poll(FSP + 0xC84, 0xFFF, 16)
        self.write(FSP + 0xAC0, 1 << 25)
        reply = [self.read(FSP + 0xAC4) for _ in range(5)]
        assert (reply[0] >> 30, reply[1], reply[3]) == (3, 0x1510DE7E, kind)
        if "take reply" not in self.skip:
            self.write(FSP + 0xC84, 0)
        return reply[4]

    def wait_for_lockdown(self):
        self.seen = [(self.read(GSP + HWCFG2), self.read(GSP + MAILBOX0)) for _ in range(POLLS)]
        self.status = self.seen[-1][1]

    def sequence(self, program):
        """Carries out a GSP_RUN_CPU_SEQUENCER, but for the opcodes in `skip`."""
        program = list(program)
        while program:
            opcode = program.pop(0)
            arguments = [program.pop(0) for _ in range((2, 3, 5, 1, 2, 0, 0, 0, 0)[opcode])]
            if opcode in self.skip:
                continue
            if opcode == 0:
                self.write(*arguments)
            elif opcode == 1:
                self.write(arguments[0], self.read(arguments[0]) & ~arguments[1] | arguments[2])
            elif opcode == 2:
                self.poll(*arguments[:3])
            elif opcode == 5:
                self.reset(GSP)
                self.allow_dma(GSP)
            elif opcode == 6:
                self.start(GSP)
            elif opcode == 8:
                self.reset(GSP)
                self.mail(GSP, self.value("libos again", self.libos))
                self.start(SEC2)
                self.poll(0x1180F8, 1 << 26, 1 << 26)
