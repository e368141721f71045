import random

import numpy as np
import pytest

import baregpu as bg
from baregpu.core.chips import SM_89
from baregpu.core.image import ArgKind
from baregpu.drivers.nv.cubin import Cubin
from baregpu.native import nvjitlink
from tests.conformance import cubins
from tests.conformance.cubins import cubin
from tests.conformance.kernels import add, image_of, words

PRINTS = """
.extern .func (.param .b32 result) vprintf(.param .b64 format, .param .b64 values);
.visible .entry prints(.param .u64 text) {
    .reg .b64 %d; .param .b64 format; .param .b64 values; .param .b32 result;
    ld.param.u64 %d, [text]; st.param.b64 [format], %d; st.param.b64 [values], 0;
    call (result), vprintf, (format, values);
}
"""


@pytest.fixture
def gpu():
    return bg.device("nv:0")


def test_only_our_cubins_say_which_arguments_are_written(gpu):
    ours = Cubin(image_of(add, gpu).code, gpu.chip).kernel("add").signature
    assert [slot.kind for slot in ours.args] == [ArgKind.WRITE, ArgKind.READ, ArgKind.VALUE]
    theirs = cubins.load(gpu, cubins.SIZES, "sizes").signature
    assert [(slot.offset, slot.size, slot.kind) for slot in theirs.args] == [
        (0, 8, ArgKind.WRITE),
        (8, 1, ArgKind.VALUE),
        (16, 8, ArgKind.WRITE),
    ]
    assert theirs.shared_bytes == 64


def test_a_cubin_runs_on_later_chips_of_its_major_version(open_gpu):
    device = open_gpu("sm_89")
    out, tell = device.alloc(4), device.load(cubin(cubins.VARIABLES, "sm_86"), "tell")
    device.submit(device.commands().dispatch(tell, [out], (1,), (1,)))
    assert words(out) == [40]
    with pytest.raises(bg.CompileError, match="is for sm_89, but the GPU is an sm_86"):
        open_gpu("sm_86").load(cubin(cubins.VARIABLES, "sm_89"), "tell")
    with pytest.raises(bg.CompileError, match="is for sm_120, but the GPU is an sm_89"):
        Cubin(cubin(cubins.VARIABLES, "sm_120"), SM_89)


@pytest.mark.parametrize(
    ("image", "cause"), [(b"\x50\xed\x55\xba" + bytes(99), "fat binary"), (cubins.HEADER.encode(), "not a cubin")]
)
def test_other_formats_are_refused_with_the_remedy(gpu, image, cause):
    with pytest.raises(bg.CompileError, match=f"{cause}.*nvcc -cubin -arch=sm_90"):
        gpu.load(image, "tell")


def test_a_call_into_libcuda_is_refused_by_name(gpu):
    with pytest.raises(bg.CompileError, match=r"'vprintf'.*cuda"):
        cubins.load(gpu, PRINTS, "prints")


def test_a_kernel_for_clusters_is_refused(gpu):
    image = nvjitlink.link(
        cubins.HEADER.replace("sm_86", "sm_90") + ".visible .entry pairs() .reqnctapercluster 2 { ret; }", "sm_90"
    )
    with pytest.raises(bg.CompileError, match="clusters"):
        gpu.load(image, "pairs")


def test_registers_limit_the_block(gpu):
    values = [f"%r{number}" for number in range(120)]
    loads = "".join(f"ld.volatile.global.u32 {value}, [%d]; " for value in values)
    stores = "".join(f"st.volatile.global.u32 [%d], {value}; " for value in values)
    body = ".visible .entry wide(.param .u64 p) { .reg .b32 %r<120>; .reg .b64 %d; ld.param.u64 %d, [p]; "
    body += loads + stores + "}"
    kernel, out = cubins.load(gpu, body, "wide"), gpu.alloc(4)
    with pytest.raises(ValueError, match="1 to 512 threads"):
        gpu.commands().dispatch(kernel, [out], (1,), (513,))
    out.write(np.uint32(5))
    gpu.submit(gpu.commands().dispatch(kernel, [out], (1,), (512,)))
    assert words(out) == [5]


def test_a_damaged_cubin_loads_or_is_refused(gpu):
    image, generator, refused = cubin(cubins.VARIABLES, "sm_90"), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(image)
        for _ in range(generator.choice([1, 4, 32])):
            damaged[generator.randrange(len(damaged))] = generator.choice([0, 1, 0x80, 0xFF])
        try:
            gpu.load(damaged, "count")
        except bg.CompileError:
            refused += 1
    assert 30 < refused < 300
