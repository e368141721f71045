"""Where a kernel or a copy may reach, and what it may find there."""

import re

import numpy as np
import pytest

from baregpu.host.interface import Temporary
from baregpu.mockgpu.engine.errors import Finding, InvalidLaunch
from baregpu.mockgpu.memory import MemoryFault
from baregpu.mockgpu.pages import GARBAGE_WORD
from baregpu.mockgpu.sanitizer.shadow import MAX_OPERATIONS
from tests.mockgpu.sanitizer.rig import CHIPS, COPIES, SHARED_WORDS, Rig, get, on, put

SHIFTED = "%j = add i32 %i, %n\n"
STORE_BYTES = SHIFTED + put("a", "%j", "7", "i8")
COPY_WORDS = SHIFTED + get("x", "a", "%j") + put("b", "%i", "%x")
COPY_BYTES = SHIFTED + get("x", "a", "%j", "i8") + put("b", "%i", "%x", "i8")
THROUGH_SHARED = (
    "%j = add i32 %t, %n\n%k = add i32 %t, 128\n"
    + put("shared", "%k", "%t")
    + "BARRIER\n"
    + get("x", "shared", "%j")
    + put("a", "%i", "%x")
)


@pytest.fixture(params=CHIPS)
def rig(request):
    return Rig(request.param)


def test_one_byte_outside_a_buffer_is_reported_with_all_its_particulars(rig):
    out = rig.alloc(255, "out")
    text = rig.finding("out-of-bounds access", STORE_BYTES, out, groups=2)
    instruction = r"st\.global\.\w+ at line \d+" if rig.is_ptx else r"global_store_\w+ at 0x"
    assert re.search(rf"write at {out + 255:#x}, 0 bytes past the end of buffer 'out' .*, by {instruction}", text)
    assert text.endswith(f"workgroup (1, 0, 0), {'wave 1, lane 63' if rig.chip == 'gfx942' else 'wave 3, lane 31'}")
    assert out.bytes.base[out.bytes.ctypes.data - out.bytes.base.ctypes.data + 255] == 0
    assert "1 bytes before buffer 'out'" in rig.finding("out-of-bounds access", STORE_BYTES, out, n=-1)
    rig.run(STORE_BYTES, out, n=127)
    assert (out.bytes[127:] == 7).all()


def test_a_load_may_not_end_outside_its_buffer(rig):
    rig.finding("out-of-bounds access", COPY_WORDS, rig.alloc(511), rig.alloc())
    rig.run(COPY_WORDS, rig.alloc(512), rig.alloc())


def test_an_unmapped_address_is_a_finding_only_beside_a_buffer(rig):
    out = rig.alloc(128, "out", red_zone=0)
    assert "past the end of buffer 'out'" in rig.finding("out-of-bounds access", STORE_BYTES, out, n=1)
    with pytest.raises(MemoryFault):
        rig.run(STORE_BYTES, out, n=1 << 30)


def test_use_after_free(rig):
    out = rig.alloc(128, "out")
    rig.run(STORE_BYTES, out)
    rig.shadow.buffers.released(out)
    assert "offset 0 of the freed buffer 'out'" in rig.finding("use after free", STORE_BYTES, out)
    rig.shadow.buffers.returned(out, 128)
    rig.run(STORE_BYTES, out)  # The driver has put something of its own there.
    rig.space.unmap(out, 128)
    rig.finding("use after free", STORE_BYTES, out)


def test_shared_memory_ends_where_the_kernel_says(rig):
    rig.run(THROUGH_SHARED, out := rig.alloc(), n=128)
    assert out.words[:128].tolist() == list(range(128))
    assert "read at offset 1024 of shared" in rig.finding("out-of-bounds access", THROUGH_SHARED, out, n=129)
    if not rig.is_ptx:  # PTX declares its own size.
        text = rig.finding("out-of-bounds access", THROUGH_SHARED, out, n=128, shared_bytes=4 * SHARED_WORDS - 1)
        assert "write at offset 1023 of shared memory (1023 bytes)" in text


def test_shared_memory_starts_unwritten_in_each_workgroup(rig):
    assert "offset 508 of shared" in rig.finding("uninitialized read", THROUGH_SHARED, rig.alloc(), n=127, groups=8)


def test_a_read_of_what_nothing_wrote(rig):
    source, out = rig.alloc(129, "source", written=False), rig.alloc()
    rig.run(STORE_BYTES, source)
    rig.run(COPY_BYTES, source, out)
    assert "offset 128 of buffer 'source'" in rig.finding("uninitialized read", COPY_BYTES, source, out, n=1)


def test_a_word_that_is_partly_padding_may_be_loaded(rig):
    source = rig.alloc(written=False)
    rig.run("%j = mul i32 %i, 4\n" + put("a", "%j", "1", "i8"), source)
    rig.run(COPY_WORDS, source, rig.alloc())


@on("gfx1100", "sm_90")
def test_a_new_buffer_inherits_no_writes(rig):
    source = rig.alloc()
    rig.shadow.buffers.released(source)
    rig.shadow.buffers.created(source, 512, "heir")
    assert "'heir'" in rig.finding("uninitialized read", COPY_WORDS, source, rig.alloc())


@on("gfx1100", "sm_90")
def test_a_copy_carries_what_is_unwritten(rig):
    source, middle, out = rig.alloc(written=False), rig.alloc(name="middle"), rig.alloc()
    rig.shadow.write(rig.operation(COPIES), rig.space, source, 516)
    rig.shadow.copy(rig.operation(COPIES), rig.space, middle, source, 4096)
    rig.run(COPY_WORDS, middle, out, n=1)
    assert "offset 516 of buffer 'middle'" in rig.finding("uninitialized read", COPY_WORDS, middle, out, n=2)


@on("gfx1100", "sm_90")
def test_the_cpu_is_known_to_have_written_what_is_not_garbage(rig):
    noted, foreign = rig.alloc(written=False, visible=True), np.full(1024, GARBAGE_WORD, np.uint32)
    rig.space.map(1 << 32, foreign.ctypes.data, foreign.nbytes)
    for address, words in ((noted, noted.words), (1 << 32, foreign)):
        words[:128] = 0
        rig.run(COPY_WORDS, address, rig.alloc())
        assert f"{address + 512:#x}" in rig.finding("uninitialized read", COPY_WORDS, address, rig.alloc(), n=1)
    noted.words[:] = GARBAGE_WORD
    rig.shadow.cpu_access(rig.operation(COPIES), noted, 1024, write=True)
    rig.run(COPY_WORDS, noted, rig.alloc(), n=1)


@on("gfx1100", "sm_90")
def test_an_abandoned_kernel_causes_no_further_reports(rig):
    out = rig.alloc(512, written=False)
    rig.finding("out-of-bounds access", STORE_BYTES, out, n=400)
    rig.run(COPY_WORDS, out, rig.alloc(), operation=rig.operation(finished=(0, 9, 0)))


@on("gfx1100", "gfx1201")
def test_a_scalar_load_may_be_wider_than_what_it_wants(rig):
    body = "%x = load <3 x i32>, ptr addrspace(1) %a, align 16\nstore <3 x i32> %x, ptr addrspace(1) %b"
    rig.run(body, rig.alloc(12), rig.alloc())
    assert "s_load" in rig.finding("out-of-bounds access", body, rig.alloc(8), rig.alloc())
    assert "s_load" in rig.finding("uninitialized read", body, rig.alloc(written=False), rig.alloc())


@on("gfx1100")
def test_a_copy_stays_inside_its_buffers(rig):
    small, large = rig.alloc(100, "small"), rig.alloc()
    rig.shadow.copy(rig.operation(COPIES), rig.space, small, large, 100)
    for destination, source, access in ((small, large, "write"), (large, small, "read")):
        with pytest.raises(Finding, match=rf"out-of-bounds access: {access} .* 'small' .* of source {COPIES}"):
            rig.shadow.copy(rig.operation(COPIES), rig.space, destination, source, 101)


@on("gfx1100", "sm_90")
@pytest.mark.parametrize(
    ("sizes", "shift", "kind", "culprit"),
    [
        ((512, 512, 512), 0, None, ""),
        ((508, 512, 512), 0, "out-of-bounds access", "first"),
        ((512, 512, 512), 1, "out-of-bounds access", "first"),
        ((512, 512, 516), 0, "uninitialized read", "third"),
    ],
)
def test_planned_temporaries_are_buffers_of_their_own(rig, sizes, shift, kind, culprit):
    arena, data = rig.alloc(2048, written=False), rig.alloc()
    lives = [("first", 0, 1, 2), ("second", 1024, 2, 4), ("third", 0, 4, 5)]
    plan = [Temporary(name, at, size, *commands) for (name, at, *commands), size in zip(lives, sizes, strict=True)]
    rig.shadow.buffers.planned(arena, plan)

    def replay():
        rig.run(COPY_WORDS, data, rig.alloc(), command=0)
        rig.run(COPY_WORDS, data, arena, command=1)
        rig.run(COPY_WORDS, arena, arena + 1024, n=shift, command=2)
        rig.run(COPY_WORDS, arena + 1024, arena, command=4)
        rig.run(COPY_WORDS, arena, data, n=(sizes[2] - 512) // 4, command=5)

    if kind is None:
        replay()
    else:
        with pytest.raises(Finding, match=rf"{kind} .* the temporary of '{culprit}'"):
            replay()


def test_serial_numbers_never_wrap(rig):
    rig.shadow._serial = MAX_OPERATIONS - 3
    a, b = rig.alloc(), rig.alloc()
    rig.run(body := get("x", "b", "%i") + put("a", "%i", "%x"), a, b)
    with pytest.raises(InvalidLaunch, match="at most 4294967295 operations"):
        rig.run(body, a, b)
