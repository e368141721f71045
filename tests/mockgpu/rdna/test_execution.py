"""Fetching, refusing, stopping, and surviving any bytes as code."""

import contextlib
import random
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from baregpu.mockgpu.memory import Access, MemoryFault
from baregpu.mockgpu.rdna import Engine, IllegalInstruction, InvalidLaunch, Stopped
from baregpu.mockgpu.rdna import kernel as kernel_module
from baregpu.mockgpu.rdna.decoder import decode
from baregpu.mockgpu.rdna.instruction import Refused
from tests.mockgpu.rdna.harness import S_ENDPGM, from_ir, from_words, only_on, store

S_BARRIER = 0xBFBD0000
V_MOV_B32 = 0x7E000200  # | destination << 17 | source
LOAD_FIRST_ARGUMENT = [0xF4040000, 0xF8000000]  # s_load_b64 s[0:1], s[0:1]


def branch(words):
    return 0xBFA00000 | words & 0xFFFF


def store_vgpr(number):
    """v_lshlrev_b32 v0, 2, v0; global_store_b32 v0, v<number>, s[0:1]"""
    return [*LOAD_FIRST_ARGUMENT, 0x30000082, 0xDC6A0000, number << 8, S_ENDPGM]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def counting_forever(barrier):
    body = f"""br label %loop
      loop:
        %n = phi i32 [0, %entry], [%next, %loop]
        %next = add i32 %n, 1
        {store("next", "%out", "i32", "%thread").replace("store", "store volatile")}
        {"call void @llvm.amdgcn.s.barrier()" * barrier}
        br label %loop
      never:"""
    return from_ir("out", body)


@pytest.mark.parametrize("barrier", [False, True])
def test_an_endless_kernel_can_be_stopped(machine, barrier):
    out = np.zeros(64, np.int32)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(machine.run, counting_forever(barrier), out, groups=50)
        wait_until(out.all)
        machine.engine.stop()
        with pytest.raises(Stopped):
            running.result(60)
    finite = from_ir("out", store("i", "%out", "i32"))
    with pytest.raises(Stopped):
        machine.run(finite, out)
    machine.engine.resume()
    machine.run(finite, out)
    assert out.tolist() == list(range(64))


@only_on("gfx1100")
def test_a_huge_grid_can_be_stopped(machine):
    threading.Timer(0.1, machine.engine.stop).start()
    with pytest.raises(Stopped):
        machine.run(from_words([S_ENDPGM]), groups=(2**31, 2**30, 1))


@only_on("gfx1100")
def test_unmapping_under_a_running_kernel(machine):
    out, other = np.zeros(64, np.int32), np.zeros(64, np.int32)
    address = machine.map(out)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(machine.run, counting_forever(True), address, groups=2)
        wait_until(out.all)
        machine.space.unmap(machine.map(other), other.nbytes)
        out[:] = 0
        wait_until(out.all)
        machine.space.unmap(address, out.nbytes)
        out[:] = 0
        with pytest.raises(MemoryFault, match="nothing is mapped"):
            running.result(60)
    assert not out.any()


def test_a_wave_may_spin_on_a_later_one_while_another_has_ended(machine):
    body = """%wave = lshr i32 %thread, 5
        switch i32 %wave, label %done [i32 0, label %spin  i32 2, label %signal]
      spin:
        %flag = load atomic i32, ptr addrspace(1) %out monotonic, align 4
        %set = icmp ne i32 %flag, 0
        br i1 %set, label %meet, label %spin
      signal:
        store atomic i32 1, ptr addrspace(1) %out monotonic, align 4
        br label %meet
      meet:
        call void @llvm.amdgcn.s.barrier()
        atomicrmw add ptr addrspace(1) %out, i32 1 monotonic
        br label %done
      done:"""
    machine.run(from_ir("out", body), out := np.zeros(1, np.int32), threads=96)
    assert out[0] == 65


@only_on("gfx1100")
def test_an_address_may_later_hold_other_code(machine):
    code, out = np.uint32([V_MOV_B32 | 1 << 17 | 129, *store_vgpr(1)]), np.zeros(64, np.int32)
    launch = machine.prepare(from_words([S_ENDPGM]), out, program_address=machine.map(code, Access.EXECUTE))
    for value in (1, 2, 3):
        machine.engine.run(launch, machine.space)
        assert (out == value).all()
        code[0] += 1
    machine.space.unmap(launch.program_address, code.nbytes)
    with pytest.raises(MemoryFault, match="execute fault"):
        machine.engine.run(launch, machine.space)


@only_on("gfx1100")
def test_translations_come_back_from_the_disk(machine, monkeypatch):
    kernel, out = from_words([V_MOV_B32 | 1 << 17 | 170, *store_vgpr(1)]), np.zeros(64, np.int32)
    machine.run(kernel, out.copy())
    monkeypatch.setattr(kernel_module, "translate", lambda *_: pytest.fail("translated again"))
    Engine().run(machine.prepare(kernel, out), machine.space)
    assert (out == 42).all()


@only_on("gfx1100")
def test_code_must_be_mapped_and_executable(machine):
    data = machine.map(np.uint32([S_ENDPGM]))
    with pytest.raises(MemoryFault, match=f"execute fault at {data:#x}: the mapping does not permit"):
        machine.run(from_words([S_ENDPGM]), program_address=data)
    for words in ([branch(100)], [V_MOV_B32], [V_MOV_B32 | 255]):
        with pytest.raises(MemoryFault, match=r"execute fault.*nothing is mapped"):
            machine.run(from_words(words))


@only_on("gfx1100")
def test_uninitialised_registers_hold_garbage(machine):
    machine.run(from_words(store_vgpr(5)), out := np.zeros(64, np.int32))
    assert len(set(out)) == 64
    machine.run(from_words([V_MOV_B32 | 1 << 17 | 40, *store_vgpr(1)]), out)
    assert out.all()


@pytest.mark.parametrize(
    "words, message",
    [
        ([V_MOV_B32 | 8 << 17], r"v_mov_b32 \[7e100200\] at 0x.*4: it uses v8, but only 8 VGPRs are allocated"),
        ([0xE0000000, 0], "buffer_load_format_x .* does not implement"),
        ([0xD7FF0000, 0], "VOP3 opcode 1023"),
        ([0xBF900002], "s_trap .* trapped"),
        ([0], r"no instruction \[00000000\] .* holds zeros"),
        ([0xFFFFFFFF], "unknown instruction"),
    ],
)
@only_on("gfx1100")
def test_illegal_instructions_are_named_when_reached(machine, words, message):
    with pytest.raises(IllegalInstruction, match=message):
        machine.run(from_words([S_BARRIER, *words, S_ENDPGM]))
    s_cbranch_execnz = 0xBFA60000
    machine.run(from_words([s_cbranch_execnz | len(words), *words, S_ENDPGM]))


@pytest.mark.parametrize(
    "settings",
    [
        *({"wave_size": 16}, {"block": (1025, 1, 1)}, {"block": (0, 1, 1)}, {"vgprs": 512}, {"lds_bytes": 1 << 17}),
        *({"last_block": (65, 0, 0)}, {"scratch_wave_bytes": 256, "scratch_waves": 1}, {"grid": (2**32 - 1,) * 3}),
    ],
    ids=str,
)
@only_on("gfx1100")
def test_invalid_launches_are_refused(machine, settings):
    with pytest.raises(InvalidLaunch):
        machine.run(from_words([S_ENDPGM]), **settings)


@only_on("gfx1100")
def test_an_empty_grid_does_nothing(machine):
    machine.run(from_words([0]), groups=(4, 0, 1))


def random_instruction(rng, isa):
    """Random bits, of any format, that decode: purely random code rarely gets past its first word."""
    prefix = rng.choice([prefix for prefix, name in isa.prefixes.items() if name in isa.opcode_fields])
    while True:
        raw = rng.getrandbits(96) & ~((1 << len(prefix)) - 1 << 32 - len(prefix)) | int(prefix, 2) << 32 - len(prefix)
        count = isa.word_count(raw)
        with contextlib.suppress(Refused):
            decode(isa, raw & (1 << 32 * count) - 1)
            return struct.unpack("3I", raw.to_bytes(12, "little"))[:count]


@pytest.mark.parametrize("seed", range(2))
@only_on("gfx1100", "gfx1201", "gfx942")
def test_random_code_touches_nothing_outside_its_mappings(machine, seed):
    rng, isa = random.Random(seed), machine.architecture
    host = np.zeros((3, 4096), np.uint8)
    address = machine.map(host[1])
    machine.space.map(0, host[1].ctypes.data, 4096)
    outcomes = set()
    others = {"RDNA4": [0xF4002000, 0xF8000000], "CDNA3": [0xC0060000, 0]}
    first_argument, end = others.get(isa.name, LOAD_FIRST_ARGUMENT), 0xBF810000 if isa.is_gfx9 else S_ENDPGM
    for attempt in range(40):
        if attempt % 4:
            words = [word for _ in range(3) for word in random_instruction(rng, isa)]
        else:
            words = [rng.getrandbits(32) for _ in range(8)]
        sizes = {"vgprs": 256, "lds_bytes": 65536, "scratch_wave_bytes": 1024}
        kernel = from_words([*first_argument, *words, end], architecture=isa, wave_size=isa.lanes, **sizes)
        watchdog = threading.Timer(5, machine.engine.stop)
        watchdog.start()
        try:
            machine.run(kernel, address, groups=3, threads=40)
            outcomes.add(None)
        except (MemoryFault, IllegalInstruction, Stopped) as error:
            outcomes.add(type(error))
        watchdog.cancel()
        watchdog.join()
        machine.engine.resume()
    assert {None, MemoryFault, IllegalInstruction} <= outcomes
    assert not host[0].any() and not host[2].any()
