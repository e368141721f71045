"""What is particular to libcuda. tests/conformance has the rest."""

import gc
import sys
import threading

import numpy as np
import pytest

import baregpu as bg
from baregpu.core.units import KIB, MIB
from baregpu.drivers.nv.cuda import baseline, probe, queue
from baregpu.drivers.nv.cuda.api import CallFailed
from baregpu.mockgpu.libcuda.constants import Result
from baregpu.mockgpu.libcuda.functions import Library
from baregpu.mockgpu.libcuda.stream import Stream
from baregpu.mockgpu.machine import create_host
from baregpu.native import nvjitlink
from tests.conformance.kernels import FOREVER, WORDS, add, assert_works, filled, image_of, launch, spin, words

FOREIGN = """.version 8.0
.target sm_90
.address_size 64
.global .u32 total = 100;
.extern .shared .align 4 .b8 room[];
.visible .entry count() { red.global.add.u32 [total], 1; ret; }
.visible .entry mix(.param .u8 small, .param .u64 out, .param .u32 place) {
    .reg .b32 %r<4>; .reg .b64 %rd;
    ld.param.u8 %r0, [small]; ld.param.u64 %rd, [out]; ld.param.u32 %r1, [place];
    mov.u32 %r2, room; add.u32 %r2, %r2, %r1; st.volatile.shared.u32 [%r2], %r0; ld.volatile.shared.u32 %r0, [%r2];
    ld.global.u32 %r3, [total]; add.u32 %r0, %r0, %r3; st.global.u32 [%rd], %r0;
    ret;
}"""


@pytest.fixture
def calls(monkeypatch):
    """Notes each call of these functions of libcuda, with its arguments."""

    def watch(*names):
        seen = []
        for name in names:
            real = getattr(Library, name)
            monkeypatch.setattr(Library, name, lambda *args, n=name, f=real: seen.append((n, *args[1:])) or f(*args))
        return seen

    return watch


def test_kernels_of_another_compiler_share_variables_and_get_all_shared_memory(cuda):
    image, out = nvjitlink.link(FOREIGN, "sm_90"), cuda.alloc(4)
    count, mix = cuda.load(image, "count"), cuda.load(image, "mix")
    commands = cuda.commands().dispatch(count, [], (2,), (5,)).barrier()
    cuda.submit(commands.dispatch(mix, [np.uint8(7), out, np.uint32(227 * KIB - 4)], (1,), (1,), 227 * KIB))
    assert words(out) == [117]


def test_a_wait_blocks_no_stream_so_loading_and_freeing_go_on(cuda):
    gate, out = cuda.signal(), filled(cuda)
    waiting = cuda.submit(cuda.commands().wait(gate, 1).fill(out, np.uint32(3)))
    cuda.alloc(4 * MIB).free()
    free = cuda.free_bytes(host=False)
    cuda.drop_caches()
    assert cuda.free_bytes(host=False) == free + 4 * MIB
    assert cuda.load(image_of(add, cuda).code, "add").name == "add"
    assert not waiting.done()
    gate.set(1)
    assert words(out) == [3] * WORDS


def test_a_replay_runs_no_python_per_kernel(cuda):
    def python_calls(kernels):
        commands, out, count = cuda.commands(), filled(cuda), 0
        source = commands.parameter(4 * WORDS)
        for _ in range(kernels):
            launch(commands, add, out, source, 1)
        ones = filled(cuda, 1)
        cuda.submit(commands, [ones]).wait(30)

        def note(*event):
            nonlocal count
            count += 1

        sys.setprofile(note)
        cuda.submit(commands, [ones])
        sys.setprofile(None)
        assert words(out) == [2] * WORDS
        return count

    assert python_calls(200) == python_calls(2)


def test_more_work_than_a_stream_holds_does_not_block_the_submitter(cuda, monkeypatch):
    monkeypatch.setattr("baregpu.mockgpu.libcuda.stream.DEPTH", 4)
    out, commands, release = filled(cuda), cuda.commands(), threading.Event()
    monkeypatch.setattr(Stream, "run_kernel", lambda *args: release.wait(30))
    for number in range(20):
        launch(commands, spin, out, 1).fill(out, np.uint32(number))
    assert not cuda.submit(commands).done()
    release.set()
    assert words(out) == [19] * WORDS


def test_the_callers_current_context_is_left_alone(cuda):
    assert_works(cuda)
    with pytest.raises(CallFailed, match="CUDA_ERROR_INVALID_CONTEXT"):
        cuda.context.api.get("cuMemAlloc_v2", 1)


def test_a_module_is_unloaded_after_its_last_kernel(cuda, calls):
    seen, image = calls("cuModuleLoadData", "cuModuleUnload"), image_of(add, cuda).code
    kernels = [cuda.load(image, "add") for _ in range(2)]
    for expected in (["cuModuleLoadData"], ["cuModuleLoadData", "cuModuleUnload"]):
        kernels.pop()
        gc.collect()
        cuda.drop_caches()
        assert [call[0] for call in seen] == expected


def test_a_cubin_that_an_old_library_refuses_names_the_remedy(failing):
    old = probe(create_host("sm_90", "nvidia=550"))[0].open()
    failing("cuModuleLoadData", Result.INVALID_IMAGE)
    with pytest.raises(bg.CompileError, match=r"cuModuleLoadData .*INVALID_IMAGE.*libcuda 12\.4.*580 or later"):
        old.load(image_of(add, old).code, "add")


def test_a_refused_call_fails_its_submission_and_the_device_goes_on(cuda, failing, monkeypatch):
    out, done = filled(cuda), cuda.signal()
    commands = launch(cuda.commands(), add, out, out, 1).signal(done, 1)
    failing("cuLaunchKernel", Result.LAUNCH_OUT_OF_RESOURCES)
    with pytest.raises(bg.DeviceFault, match=r"cuLaunchKernel failed with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES.*'add'"):
        cuda.submit(commands).wait(30)
    monkeypatch.undo()
    assert done.value == 0
    assert_works(cuda)


@pytest.mark.parametrize("then_wait", [False, True])
def test_a_fault_names_its_kernel_and_loses_the_context(cuda, then_wait):
    out = filled(cuda)
    commands = launch(launch(cuda.commands(), add, out, out, 1), spin, np.uint64(0x123456000), 1)
    with pytest.raises(bg.DeviceFault, match="CUDA_ERROR_ILLEGAL_ADDRESS") as fault:
        cuda.submit(commands.wait(cuda.signal(), int(then_wait))).wait(30)
    assert (fault.value.kernel, fault.value.address) == ("spin", None)
    assert any("ILLEGAL_ADDRESS" in line for line in cuda.report())
    with pytest.raises(bg.DeviceUnavailable, match="lost its context; restart the process"):
        cuda.alloc(4)


def test_a_call_that_meets_a_fault_first_says_to_restart(cuda):
    cuda.submit(launch(cuda.commands(), spin, np.uint64(0x123456000), 1))
    cuda.host.clock.wait_until(cuda.poll_fault, seconds=30, what="the fault")
    with pytest.raises(bg.DeviceUnavailable, match=r"cuMemAlloc_v2 .*ILLEGAL_ADDRESS.*restart the process"):
        cuda.alloc(64 * MIB)


def test_an_endless_kernel_blocks_no_call_for_good_and_says_to_restart(cuda, monkeypatch):
    image, streams, run = image_of(add, cuda).code, [], Stream.run_kernel
    monkeypatch.setattr(queue, "STOP_SECONDS", 0.05)
    monkeypatch.setattr(Stream, "run_kernel", lambda stream, *args: streams.append(stream) or run(stream, *args))
    submission = cuda.submit(launch(cuda.commands(), spin, cuda.alloc(4), FOREVER))
    try:
        cuda.host.clock.wait_until(lambda: streams, seconds=30, what="the launch")
        monkeypatch.setattr("baregpu.hcq.device.DEFAULT_TIMEOUT_SECONDS", 0.05)
        with pytest.raises(bg.DeviceTimeout, match="cuModuleLoadData did not return"):
            cuda.load(image, "add")
        for call in (lambda: submission.wait(0.05), lambda: cuda.alloc(4)):
            with pytest.raises(bg.DeviceTimeout, match=r"cannot interrupt a kernel; restart the process.*'spin'"):
                call()
    finally:
        cuda.queue("compute").abandon()
        streams[0].stop()


def test_the_baseline_times_launches_that_python_does_not_make(cuda, calls, monkeypatch):
    monkeypatch.setattr(baseline, "ROUNDS", 3)
    monkeypatch.setattr(baseline, "LAUNCHES", 7)
    seen = calls("cuLaunchKernel")
    monkeypatch.delitem(cuda.context.api.functions, "cuLaunchKernel")
    assert baseline.launch_seconds(cuda) > 0
    assert len(seen) == 21
    assert_works(cuda)
