import numpy as np
import pytest

from baregpu.mockgpu.memory import READ_WRITE, Access, AddressSpace, FaultReason, Mapping, MemoryFault
from tests.mockgpu.rdna.harness import Machine, element, from_ir, load, store

KINDS = {1: "i8", 2: "i16", 4: "i32", 8: "<2 x i32>", 12: "<3 x i32>", 16: "<4 x i32>"}
THREADS = np.arange(64, dtype=np.int32)
LDS = "@lds = addrspace(3) global [1024 x i32] poison, align 16"
BARRIER = (
    'fence syncscope("workgroup") release\ncall void @llvm.amdgcn.s.barrier()\nfence syncscope("workgroup") acquire\n'
)
RNG = np.random.default_rng(0)


def copy_kernel(size, space=1):
    """Each thread copies from one byte offset to another, unless the first is negative."""
    kind, pointer = KINDS[size], f"ptr addrspace({space})"
    body = f"""{load("from", "%sources", "i32")} {load("to", "%targets", "i32")}
        %active = icmp sge i32 %from, 0
        br i1 %active, label %copy, label %done
      copy:
        {element("p", "%in", "i8", "%from", space)} {element("q", "%out", "i8", "%to", space)}
        %value = load {kind}, {pointer} %p, align 1
        store {kind} %value, {pointer} %q, align 1
        br label %done
      done:"""
    return from_ir(f"{pointer} %in,{pointer} %out,sources,targets", body)


def copied(data, sources, targets, size):
    result = np.zeros_like(data)
    for source, target in zip(sources, targets, strict=True):
        if source >= 0:
            result[target : target + size] = data[source : source + size]
    return result


@pytest.mark.parametrize("space", [1, 0], ids=["global", "flat"])
@pytest.mark.parametrize("size", KINDS)
def test_every_pattern_of_addresses(machine, size, space):
    data = RNG.integers(0, 256, 8192, np.uint8)
    contiguous, scattered = THREADS * size + 1, RNG.permutation(THREADS) * 127
    sparse = np.where(RNG.random(64) < 0.5, contiguous, -(2**30))
    for sources in (contiguous, scattered, THREADS * 0 + 5, sparse, np.where(THREADS < 40, -1, scattered)):
        for targets in (contiguous, scattered):
            out = np.zeros_like(data)
            machine.run(copy_kernel(size, space), data, out, sources, targets)
            np.testing.assert_array_equal(out, copied(data, sources, targets, size))


@pytest.mark.parametrize("size", KINDS)
@pytest.mark.parametrize("access", [Access.READ, Access.WRITE])
def test_one_byte_outside_a_mapping_faults(machine, size, access):
    host = np.zeros(3 * 1024, np.uint8)
    address = machine.map(host[1024:2048]) - 1
    ones = np.ones(2048, np.uint8)
    for offsets, faulting in ((THREADS * size + 1026 - 64 * size, 1025), (THREADS * size, 0)):
        buffers = (address, ones) if access == Access.READ else (ones, address)
        with pytest.raises(MemoryFault, match=r"global_.* workgroup \(0, 0, 0\), wave [01], lane (0|31)") as caught:
            machine.run(copy_kernel(size), *buffers, offsets, offsets)
        fault = caught.value
        assert (fault.address, fault.access, fault.reason) == (address + faulting, access, FaultReason.UNMAPPED)
    assert not host[:1024].any() and not host[2048:].any()


def test_permissions_are_checked(machine):
    out = np.zeros(256, np.uint8)
    with pytest.raises(MemoryFault, match=r"write fault.*does not permit"):
        machine.run(copy_kernel(4), out + 1, machine.map(out, Access.READ), THREADS * 4, THREADS * 4)
    assert not out.any()


def test_scalar_loads_are_checked(machine):
    kernel = from_ir("in,out", load("x", "%in", "<4 x i32>", "0") + store("x", "%out", "<4 x i32>"))
    with pytest.raises(MemoryFault, match="s_load_b128"):
        machine.run(kernel, np.zeros(3, np.int32), np.zeros(256, np.int32))


def test_a_walker_supplies_small_scattered_pages_on_demand():
    page, base = 100, 1 << 20
    pages = RNG.integers(0, 256, (21, 2 * page), np.uint8)[::-1, :page]
    data = pages.flatten()

    def walk(address):
        index = (address - base) // page
        start = base + index * page
        return Mapping(start, start + page, pages[index].ctypes.data, READ_WRITE) if 0 <= index < len(pages) else None

    sources, targets = THREADS * 15, RNG.permutation(THREADS) * 16
    Machine(AddressSpace(walk)).run(copy_kernel(16), base, base + 1000, sources, targets)
    np.testing.assert_array_equal(pages.flatten()[1000:2024], copied(data, sources, targets, 16)[:1024])


@pytest.mark.parametrize("kind", ["i8", "i16"])
def test_narrow_loads_extend(machine, kind):
    data = RNG.integers(-128, 128, 64).astype(f"int{kind[1:]}")
    body = f"{load('x', '%in', kind)} %wide = sext {kind} %x to i32\n{store('wide', '%out', 'i32')}"
    machine.run(from_ir("in,out", body), data, out := np.zeros(64, np.int32))
    np.testing.assert_array_equal(out, data)


def lds_kernel(kind):
    """Threads store their value, and read two others'."""
    body = f"""{load("x", "%in", kind)} {store("x", "@lds", kind, "%thread", 3)} {BARRIER}
        {load("other", "%others", "i32", "%thread")} %next = add nuw nsw i32 %other, 3
        {load("y", "@lds", kind, "%other", 3)} {load("z", "@lds", kind, "%next", 3)}
        %sum = add {kind} %y, %z
        {store("sum", "%out", kind)}"""
    return from_ir("in,others,out", body, LDS)


@pytest.mark.parametrize("size", [1, 2, 4, 8, 16])
def test_waves_share_lds_across_a_barrier(machine, size):
    data = RNG.integers(0, 256, (9, 64, size), np.uint8).view(f"u{min(size, 4)}")
    patterns = (RNG.integers(0, 61, 64), THREADS % 16, THREADS // 16, THREADS % 8, THREADS // 8 * 5, THREADS % 32 + 7)
    for others in patterns:
        machine.run(lds_kernel(KINDS[size]), data, others.astype(np.int32), out := np.zeros_like(data), groups=9)
        np.testing.assert_array_equal(out, data[:, others] + data[:, others + 3])


def test_lds_has_bounds_and_starts_as_garbage(machine):
    data, out = np.zeros(64, np.int32), np.zeros(64, np.int32)
    machine.run(lds_kernel("i32"), data, THREADS + 957, out)
    assert len(set(out)) > 60
    with pytest.raises(MemoryFault, match=r"read fault at 0x1000: .*shared memory.*ds_load"):
        machine.run(lds_kernel("i32"), data, THREADS + 958, out)


def private_kernel(kind, count, attributes=""):
    body = f"""%array = alloca [{count} x {kind}], align 16, addrspace(5)
        {element("row", "%in", f"[{count} x {kind}]")}
        {"".join(load(f"x{n}", "%row", kind, n) + store(f"x{n}", "%array", kind, n, 5) for n in range(count))}
        {load("pick", "%picks", "i32")} {load("y", "%array", kind, "%pick", 5)} {store("y", "%out", kind)}"""
    return from_ir("in,picks,out", body, attributes=attributes)


@pytest.mark.parametrize("size", [1, 2, 4, 8, 16])
def test_private_arrays_in_scratch(machine, size):
    data, picks = RNG.integers(0, 256, (640, 160, size), np.uint8), RNG.integers(0, 160, 640, np.int32)
    kernel = private_kernel(KINDS[size], 160)
    assert kernel(machine.chip).launch.scratch_wave_bytes
    machine.run(kernel, data, picks, out := np.zeros((640, size), np.uint8), groups=10)
    np.testing.assert_array_equal(out, data[np.arange(640), picks])
    with pytest.raises(MemoryFault, match="outside the thread's scratch"):
        machine.run(kernel, data, picks + 256, out, groups=10)
    with pytest.raises(MemoryFault, match="nothing is mapped"):
        machine.run(kernel, data, picks, out, scratch_address=1 << 30)


def test_spilled_registers(machine):
    count = 100
    volatile = "".join(load(f"x{n}", "%row", "i32", n).replace("load", "load volatile") for n in range(count))
    stores = "".join(
        store(f"x{n}", "%row", "i32", count - 1 - n).replace("store", "store volatile") for n in range(count)
    )
    kernel = from_ir(
        "data", element("row", "%data", f"[{count} x i32]") + volatile + stores, "", '"amdgpu-num-vgpr"="32"'
    )
    assert kernel(machine.chip).launch.scratch_wave_bytes
    data = RNG.integers(0, 2**31, (256, count), np.int32)
    expected = data[:, ::-1].copy()
    machine.run(kernel, data, groups=4)
    np.testing.assert_array_equal(data, expected)


def test_flat_pointers_reach_lds_scratch_and_global_memory(machine):
    body = f"""%slot = alloca [4 x i64], addrspace(5)
        {element("shared", "@lds", "i64", "%thread", 3)} {element("global", "%spare", "i64")}
        %odd.slot = getelementptr i8, ptr addrspace(5) %slot, i32 3
        %a = addrspacecast ptr addrspace(5) %odd.slot to ptr
        %b = addrspacecast ptr addrspace(3) %shared to ptr
        %c = addrspacecast ptr addrspace(1) %global to ptr
        %low = icmp ult i32 %lane, 10
        %high = icmp ugt i32 %lane, 20
        %ab = select i1 %low, ptr %a, ptr %b
        %p = select i1 %high, ptr %c, ptr %ab
        {load("x", "%data", "i64")}
        store volatile i64 %x, ptr %p, align 1
        %from.a = load volatile i64, ptr addrspace(5) %odd.slot, align 1
        %from.b = load volatile i64, ptr addrspace(3) %shared
        %from.c = load volatile i64, ptr addrspace(1) %global
        %from.ab = select i1 %low, i64 %from.a, i64 %from.b
        %y = select i1 %high, i64 %from.c, i64 %from.ab
        {store("y", "%out", "i64")}"""
    data = RNG.integers(0, 2**63, 64)
    machine.run(from_ir("data,spare,out", body, LDS), data, data * 0, out := data * 0)
    np.testing.assert_array_equal(out, data)


ATOMICS = {"add": np.add, "max": np.maximum, "min": np.minimum, "xor": np.bitwise_xor, "or": np.bitwise_or}


@pytest.mark.parametrize("kind, dtype", [("i32", np.int32), ("i64", np.int64)])
def test_atomics_from_all_cores(machine, kind, dtype):
    body = load("x", "%in", kind) + "%bin = and i32 %i, 3\n"
    for name in ATOMICS:
        body += element(f"{name}.at", f"%{name}", kind, "%bin")
        body += f"atomicrmw {name} ptr addrspace(1) %{name}.at, {kind} %x monotonic\n"
    body += f"%ticket = atomicrmw add ptr addrspace(1) %counter, {kind} 1 monotonic\n" + store(
        "ticket", "%tickets", kind
    )
    data = RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 64 * 500, dtype)
    bins, tickets = [np.zeros(4, dtype) for _ in ATOMICS], np.zeros_like(data)
    kernel = from_ir(",".join(["in", "counter", "tickets", *ATOMICS]), body)
    machine.run(kernel, data, np.zeros(1, dtype), tickets, *bins, groups=500)
    for function, result in zip(ATOMICS.values(), bins, strict=True):
        np.testing.assert_array_equal(result, function.reduce(data.reshape(-1, 4), dtype=dtype))
    np.testing.assert_array_equal(np.sort(tickets), np.arange(len(data)))


@pytest.mark.parametrize("operation, expected", [("fadd", np.sum), ("fmax", np.max)])
def test_float_atomics_in_lds_and_global_memory(machine, operation, expected):
    body = f"""store float 0.0, ptr addrspace(3) @lds
        {BARRIER} {load("x", "%in", "float")}
        atomicrmw {operation} ptr addrspace(3) @lds, float %x monotonic
        {BARRIER} %total = load float, ptr addrspace(3) @lds
        {element("own", "%out", "float", "%thread")}
        atomicrmw {operation} ptr addrspace(1) %own, float %total monotonic"""
    data = RNG.integers(0, 1000, 6400).astype(np.float32)
    machine.run(from_ir("in,out", body, LDS), data, out := np.zeros(64, np.float32), groups=100)
    np.testing.assert_array_equal(out, expected(data))


def test_a_misaligned_atomic_faults(machine):
    kernel = from_ir("counter", "atomicrmw add ptr addrspace(1) %counter, i32 1 monotonic")
    with pytest.raises(MemoryFault, match="misaligned"):
        machine.run(kernel, machine.map(np.zeros(4, np.int32)) + 2)
