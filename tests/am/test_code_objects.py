"""Loading kernels, and what they are given at launch."""

import contextlib
import random
import struct

import numpy as np
import pytest

from baregpu.core.errors import CompileError
from baregpu.core.image import ArgKind, ArgSlot
from baregpu.native import llvm
from tests.am import kernels
from tests.am.kernels import compiled, load, words


def test_the_signature_comes_from_the_metadata(gpu):
    ir = """
    define amdgpu_kernel void @k(ptr addrspace(1) noalias %to, i16 %a, ptr addrspace(1) noalias readonly %from) #0
        !reqd_work_group_size !0 {
      %value = load i16, ptr addrspace(1) %from
      store i16 %value, ptr addrspace(1) %to
      ret void
    }
    attributes #0 = { "amdgpu-flat-work-group-size"="64,64" }
    !0 = !{i32 32, i32 2, i32 1}
    """
    signature = load(gpu, ir, "k").signature
    assert signature.args == (ArgSlot(0, 8, ArgKind.WRITE), ArgSlot(8, 2, ArgKind.VALUE), ArgSlot(16, 8, ArgKind.READ))
    assert (signature.required_block, signature.max_block_threads) == ((32, 2, 1), 64)


def test_kernels_of_one_image_share_its_relocated_variables(gpu):
    image, out = compiled(kernels.GLOBALS, gpu.chip.name), gpu.alloc(4)
    add, get = gpu.load(image, "add"), gpu.load(image, "get")
    commands = gpu.commands().dispatch(add, [np.int32(3)], (1,), (1,)).barrier().dispatch(get, [out], (1,), (1,))
    gpu.submit(commands).wait(30)
    assert words(out) == [47]


def test_the_dispatch_packet(gpu):
    out = gpu.alloc(32)
    kernel = load(gpu, kernels.dump("dispatch", 8), "dump")
    gpu.submit(gpu.commands().dispatch(kernel, [out], (5, 3, 1), (4, 2, 1), shared_bytes=96)).wait(30)
    assert struct.unpack("<Bx5H5I", out.read()) == (2, 2, 4, 2, 1, 0, 20, 6, 1, 0, 96)


def test_hidden_arguments(gpu):
    out = gpu.alloc(68)
    kernel = load(gpu, kernels.dump("implicitarg", 17), "dump")
    gpu.submit(gpu.commands().dispatch(kernel, [out], (5, 3, 2), (4, 2, 1))).wait(30)
    counts_sizes_remainders_offsets_dimensions = (5, 3, 2, 4, 2, 1, 0, 0, 0, 0, 0, 0, 3)
    assert struct.unpack("<3I6H16x3QH2x", out.read()) == counts_sizes_remainders_offsets_dimensions


@pytest.mark.parametrize("stride", [1, 255])
def test_dynamic_shared_memory_follows_the_fixed_part(gpu, stride):
    out, kernel = gpu.alloc(256), load(gpu, kernels.REVERSE, "reverse")
    commands = gpu.commands().dispatch(kernel, [out, np.int32(stride)], (1,), (64,), shared_bytes=256 * stride)
    gpu.submit(commands).wait(30)
    assert words(out) == list(range(1063, 999, -1))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"", "not an AMD code object"),
        (b"__CLANG_OFFLOAD_BUNDLE__" + bytes(100), "bundle has no code object"),
        (b"CCOB" + bytes(100), "--no-offload-compress"),
        (lambda: compiled(kernels.STORE, "gfx942"), "is for gfx942, but the GPU is a gfx1100"),
        (lambda: llvm.compile_object("define void @store() { ret void }", llvm.host_target()), "another kind of"),
        (lambda: llvm.compile_object(kernels.STORE, llvm.Target("amdgcn-amd-amdpal", "gfx1100")), "HSA ABI"),
        (lambda: compiled(kernels.GLOBALS), "no kernel 'store', only 'add', 'get'"),
        (lambda: compiled(kernels.GLOBALS.replace("addrspace(1) global i32 40", "external addrspace(1) global i32")),
         "needs the symbol 'counter'"),
    ],
)  # fmt: skip
def test_a_foreign_image_is_refused_with_the_reason(machine, image, message):
    (gpu,) = machine()
    with pytest.raises(CompileError, match=message):
        gpu.load(image() if callable(image) else image, "store")


@pytest.mark.parametrize(
    "target", ["gfx1100", "gfx11-generic", "gfx1200", "gfx1201", "gfx12-generic", "gfx942", "gfx9-4-generic"]
)
def test_each_chip_takes_its_own_and_its_generic_code(gpu, chip, target):
    image = compiled(kernels.STORE + kernels.VERSION_6, target)
    if target not in (chip, kernels.GENERIC[chip]):
        with pytest.raises(CompileError, match=f"is for {target}, but the GPU is a {chip}; .*-mcpu={chip}"):
            gpu.load(image, "store")
        return
    out = gpu.alloc(4)
    gpu.submit(gpu.commands().dispatch(gpu.load(image, "store"), [out, np.int32(5)], (1,), (1,))).wait(30)
    assert words(out) == [5]


def bundled(ir, *chips):
    members = {"host-x86_64-unknown-linux--": b""} | {f"hipv4-amdgcn-amd-amdhsa--{c}": compiled(ir, c) for c in chips}
    head, body = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(members)), b""
    for name, member in members.items():
        head += struct.pack("<3Q", 256 + len(body), len(member), len(name)) + name.encode()
        body += member
    return head.ljust(256, b"\0") + body


def test_a_bundle_gives_the_member_for_the_chip(machine):
    image = bundled(kernels.STORE, "gfx1201", "gfx1100")
    gpu, other = machine("gfx1100,gfx942")
    out = gpu.alloc(4)
    gpu.submit(gpu.commands().dispatch(gpu.load(image, "store"), [out, np.int32(5)], (1,), (1,))).wait(30)
    assert words(out) == [5]
    with pytest.raises(CompileError, match=r"none of the bundle's 2 .* for gfx1201, but the GPU is a gfx942"):
        other.load(image, "store")


@pytest.mark.parametrize("pack", [compiled, bundled])
def test_every_truncation_is_refused(machine, chip, pack):
    (gpu,) = machine(chip)
    image = pack(kernels.STORE, chip)
    for length in range(24, len(image), 29):
        with pytest.raises(CompileError, match="truncated"):
            gpu.load(image[:length], "store")


@pytest.mark.parametrize("pack", [compiled, bundled])
def test_damage_gives_one_line_or_goes_unnoticed(gpu, chip, pack):
    image, rng, refused = pack(kernels.GLOBALS, chip), random.Random(chip), 0
    out = gpu.alloc(4)
    for _ in range(80):
        damaged = bytearray(image)
        for _ in range(6):
            damaged[rng.randrange(len(image))] = rng.choice([0, 0xFF, rng.randrange(256)])
        try:
            kernel = gpu.load(bytes(damaged), "get")
        except CompileError as error:
            refused += 1
            assert "\n" not in str(error)
        else:
            with contextlib.suppress(TypeError, ValueError):  # Its signature may have changed.
                gpu.commands().dispatch(kernel, [out], (1,), (1,)).finalise()
    assert refused > 20
