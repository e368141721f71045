"""The mock of libcuda, called through its function pointers by a client that shares nothing with our driver."""

import ctypes
import errno
from concurrent.futures import ThreadPoolExecutor, wait
from ctypes import byref, c_uint64

import pytest

from baregpu.core.units import GIB, KIB, MIB
from baregpu.mockgpu.libcuda.constants import Result
from baregpu.mockgpu.machine import create_host
from baregpu.native import nvjitlink

PTX = """.version 8.0
.target sm_86
.address_size 64
.visible .entry store(.param .u64 out, .param .u32 value) .maxntid 128, 1, 1 {
    .reg .b32 %r; .reg .b64 %rd;
    ld.param.u64 %rd, [out]; ld.param.u32 %r, [value]; st.global.u32 [%rd], %r; ret;
}
.visible .entry hold(.param .u64 flag) .reqntid 1, 1, 1 {
    .reg .pred %p; .reg .b32 %r; .reg .b64 %rd;
    ld.param.u64 %rd, [flag];
again:
    ld.volatile.global.u32 %r, [%rd]; setp.ne.u32 %p, %r, 1; @%p bra again; ret;
}"""
MAX_DYNAMIC_SHARED = 8


class Client:
    def __init__(self, spec="sm_86"):
        self.host = create_host(spec, "")

    def status(self, name, *arguments):
        function = ctypes.CFUNCTYPE(ctypes.c_int)(self.host.find_function("libcuda.so.1", name))
        return function(*(c_uint64(value) if isinstance(value, int) else value for value in arguments))

    def get(self, name, *arguments):
        result = c_uint64()
        assert self.status(name, byref(result), *arguments) == 0, self.host.kernel_log()
        return result.value

    def start(self):
        assert self.status("cuInit", 0) == 0
        self.context = self.get("cuDevicePrimaryCtxRetain", 0)
        assert self.status("cuCtxSetCurrent", self.context) == 0
        self.stream, self.memory = self.get("cuStreamCreate", 1), self.get("cuMemAlloc_v2", 100)
        self.pinned = self.get("cuMemHostAlloc", 64, 3)
        self.words = (ctypes.c_uint32 * 16).from_address(self.pinned)
        self.module = self.get("cuModuleLoadData", nvjitlink.link(PTX, "sm_86"))
        self.store, self.hold = (self.get("cuModuleGetFunction", self.module, name) for name in (b"store", b"hold"))
        return self

    def launch(self, function, *arguments, grid=(1, 1, 1), block=(1, 1, 1), shared=0, stream=None):
        values = (c_uint64 * len(arguments))(*arguments)
        pointers = (c_uint64 * 2)(*(ctypes.addressof(values) + 8 * number for number in range(len(arguments))))
        status = self.status("cuLaunchKernel", function, *grid, *block, shared, stream or self.stream, pointers, 0)
        values[:] = [0] * len(arguments)  # The library must have taken its copy.
        return status

    def in_thread(self, pool, name, *arguments):
        return pool.submit(lambda: self.status("cuCtxSetCurrent", self.context) or self.status(name, *arguments))


@pytest.fixture
def client():
    return Client().start()


def test_a_function_that_the_mock_lacks_is_missing():
    with pytest.raises(OSError, match="cuStreamWaitValue64_v2") as error:
        Client().status("cuStreamWaitValue64_v2")
    assert error.value.errno == errno.ENOSYS


def test_calls_need_cuinit_and_a_current_context_on_their_thread(client):
    assert Client().status("cuDeviceGetCount", byref(c_uint64())) == Result.NOT_INITIALIZED
    with ThreadPoolExecutor() as pool:
        assert pool.submit(client.status, "cuStreamQuery", client.stream).result() == Result.INVALID_CONTEXT


def test_a_stream_runs_in_order_and_apart_from_the_caller_and_other_streams(client):
    other = client.get("cuStreamCreate", 1)
    assert client.launch(client.hold, client.pinned) == client.launch(client.store, client.memory, 42) == 0
    assert client.status("cuMemcpyAsync", client.pinned + 4, client.memory, 4, client.stream) == 0
    assert client.status("cuStreamWriteValue64_v2", client.stream, client.pinned + 8, 2**32 + 5, 0) == 0
    assert client.status("cuStreamQuery", client.stream) == Result.NOT_READY
    assert client.status("cuMemsetD32Async", client.pinned, 1, 1, other) == 0
    assert client.status("cuStreamSynchronize", client.stream) == 0
    assert client.words[:4] == [1, 42, 5, 1]
    assert client.words[4] != 0  # fresh memory


@pytest.mark.parametrize(
    "call",
    [
        lambda c: ("cuMemFree_v2", c.memory),
        lambda c: ("cuMemFreeHost", c.get("cuMemHostAlloc", 1, 0)),
        lambda c: ("cuModuleLoadData", byref(c_uint64()), nvjitlink.link(PTX, "sm_86")),
        lambda c: ("cuModuleUnload", c.module),
        lambda c: ("cuMemcpyAsync", c.pinned + 8, c.pinned + 16, 4, c.stream),
    ],
)
def test_calls_that_may_synchronise_wait_for_a_running_kernel(client, call):
    arguments = call(client)
    assert client.launch(client.hold, client.pinned) == 0
    with ThreadPoolExecutor() as pool:
        pending = client.in_thread(pool, *arguments)
        returned_early = wait([pending], 0.05).done
        client.words[0] = 1
        assert (bool(returned_early), pending.result(30)) == (False, 0)


@pytest.mark.parametrize(
    ("result", "reason", "misuse"),
    [
        ("INVALID_DEVICE", "no device 1", lambda c: c.status("cuDeviceGet", byref(c_uint64()), 1)),
        ("INVALID_VALUE", "size is 0", lambda c: c.status("cuMemAlloc_v2", byref(c_uint64()), 0)),
        ("INVALID_VALUE", "device memory", lambda c: c.status("cuMemFree_v2", c.pinned)),
        ("INVALID_VALUE", "one allocation", lambda c: c.status("cuMemcpyAsync", c.memory + 90, c.pinned, 11, c.stream)),
        ("INVALID_VALUE", "aligned", lambda c: c.status("cuMemsetD32Async", c.memory + 2, 0, 1, c.stream)),
        ("INVALID_VALUE", "aligned", lambda c: c.status("cuStreamWriteValue64_v2", c.stream, c.pinned + 4, 1, 0)),
        ("INVALID_VALUE", "no flags", lambda c: c.status("cuStreamWriteValue32_v2", c.stream, c.pinned, 1, 1)),
        ("INVALID_HANDLE", "no such", lambda c: c.status("cuStreamQuery", c.stream & 0xFFFFFFFF | 1)),
        ("INVALID_IMAGE", "ELF", lambda c: c.status("cuModuleLoadData", byref(c_uint64()), bytes(100))),
        ("NOT_FOUND", "'gone'", lambda c: c.status("cuModuleGetFunction", byref(c_uint64()), c.module, b"gone")),
        ("INVALID_VALUE", "argument 1", lambda c: c.launch(c.store, c.memory)),
        ("INVALID_VALUE", "empty", lambda c: c.launch(c.store, c.memory, 1, grid=(1, 0, 1))),
        ("INVALID_VALUE", "65535", lambda c: c.launch(c.store, c.memory, 1, grid=(1, 65536, 1))),
        ("INVALID_VALUE", "(1, 1, 1)", lambda c: c.launch(c.hold, c.pinned, block=(2, 1, 1))),
        ("LAUNCH_OUT_OF_RESOURCES", "128", lambda c: c.launch(c.store, c.memory, 1, block=(129, 1, 1))),
        ("INVALID_HANDLE", "no such", lambda c: c.status("cuModuleUnload", c.module) or c.launch(c.store, 0, 0)),
    ],
)
def test_misuse_is_refused_with_a_reason_and_breaks_nothing(client, result, reason, misuse):
    assert misuse(client) == Result[result]
    assert reason in client.host.kernel_log()[-1]
    assert client.status("cuStreamSynchronize", client.stream) == 0


def test_more_than_48_kib_of_shared_memory_must_be_asked_for(client):
    def statuses():
        return [client.launch(client.store, client.memory, 1, shared=48 * KIB + more) for more in (0, 1)]

    assert statuses() == [0, Result.INVALID_VALUE]
    assert client.status("cuFuncSetAttribute", client.store, MAX_DYNAMIC_SHARED, 100 * KIB) == Result.INVALID_VALUE
    assert client.status("cuFuncSetAttribute", client.store, MAX_DYNAMIC_SHARED, 99 * KIB) == 0
    assert statuses() == [0, 0]


def test_a_cubin_for_another_chip_is_refused(client):
    image = nvjitlink.link(PTX, "sm_90")
    assert client.status("cuModuleLoadData", byref(c_uint64()), image) == Result.NO_BINARY_FOR_GPU


def test_device_memory_runs_out_and_comes_back(client):
    large = client.get("cuMemAlloc_v2", 24 * GIB - 2 * MIB)
    assert client.status("cuMemAlloc_v2", byref(c_uint64()), 1) == Result.OUT_OF_MEMORY
    assert client.status("cuMemFree_v2", large) == 0
    assert client.get("cuMemGetInfo_v2", byref(c_uint64())) == 24 * GIB - 2 * MIB


@pytest.mark.parametrize(("offset", "result"), [(1 << 20, Result.ILLEGAL_ADDRESS), (1, Result.MISALIGNED_ADDRESS)])
def test_a_fault_stops_every_stream_and_every_later_call_repeats_it(client, offset, result):
    other, before = client.get("cuStreamCreate", 1), client.words[2]
    assert client.launch(client.hold, client.pinned + 4, stream=other) == client.launch(client.hold, client.pinned) == 0
    assert client.launch(client.store, client.memory + offset, 1) == 0
    assert client.status("cuStreamWriteValue32_v2", client.stream, client.pinned + 8, 1, 0) == 0
    client.words[0] = 1
    assert client.status("cuStreamSynchronize", other) == result
    assert client.status("cuMemAlloc_v2", byref(c_uint64()), 1) == result
    assert client.words[2] == before
    assert "in kernel 'store'" in client.host.kernel_log()[-1]
