"""A falcon's boot ROM, which lets only signed programs run. When it objects, the falcon just halts."""

from collections.abc import Mapping
from typing import NamedTuple

from baregpu.autogen import nv_regs as regs
from baregpu.mockgpu.nv.pci.board import Board
from baregpu.mockgpu.nv.pci.falcon import BOOTVEC, STALE, Falcon
from baregpu.mockgpu.nv.pci.signing import RSA3K_BYTES, Seal
from baregpu.mockgpu.pci.core import Refused

SOURCE = "kgspExecuteHsFalcon_GA102"


class Program(NamedTuple):
    name: str
    address: int
    code: Seal
    data: Seal
    patched: tuple[range, ...]
    """The parts of the data that a driver fills in, besides the signature. The seal counts them as zeros."""
    signature_offset: int
    signatures: Mapping[int, Seal]
    """By fuse version."""
    engine: int
    ucode: int


def authenticate(falcon: Falcon, board: Board, programs: list[Program]) -> Program:
    """The one of these that the falcon has been given."""
    if falcon[STALE]:
        raise Refused("it runs a signed program only once after each reset (kflcnReset)")
    falcon[STALE] = True
    address = falcon[BOOTVEC]
    code = falcon.memory.secure_code(address)
    if not code:
        raise Refused(f"boot ROM: no secure block of IMEM has the tag of BOOTVEC, {address:#x} ({SOURCE})")
    program = next((program for program in programs if program.code.begins(code)), None)
    if program is None:
        raise Refused(f"boot ROM: the {len(code)} bytes at {address:#x} are no whole program signed for this falcon")
    settings = (
        (BOOTVEC, program.address),
        (regs.PFALCON2_FALCON_MOD_SEL, regs.PFALCON2_FALCON_MOD_SEL.encode(ALGO="RSA3K")),
        (regs.PFALCON2_FALCON_BROM_ENGIDMASK, program.engine),
        (regs.PFALCON2_FALCON_BROM_CURR_UCODE_ID, program.ucode),
        (regs.PFALCON2_FALCON_BROM_PARAADDR, program.signature_offset),
    )
    for register, wanted in settings:
        if falcon[register] != wanted:
            found = f"{register.name} is {falcon[register]:#x}"
            raise Refused(f"boot ROM: {found}, but {program.name} needs {wanted:#x} ({SOURCE})")
    _check_data(falcon, program)
    version = board.fuse_version(program.engine, program.ucode)
    if not program.signatures[version].begins(falcon.memory.data(program.signature_offset, RSA3K_BYTES)):
        raise Refused(
            f"boot ROM: {program.name} lacks its signature for fuse version {version} (kgspReadUcodeFuseVersion)"
        )
    return program


def _check_data(falcon: Falcon, program: Program) -> None:
    data = bytearray(falcon.memory.data())
    for part in (*program.patched, range(program.signature_offset, program.signature_offset + RSA3K_BYTES)):
        data[part.start : part.stop] = bytes(len(part))
    if not program.data.begins(bytes(data)):
        raise Refused(f"boot ROM: DMEM does not begin with the {program.data.size} bytes of {program.name}'s data")
