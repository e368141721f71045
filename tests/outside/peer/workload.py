"""What tinygrad computes on the mock, against NumPy."""

import contextlib
import io
from unittest import mock

import numpy as np
import pytest
from tinygrad import Context, Device, Tensor, TinyJit, nn
from tinygrad.helpers import wait_cond
from tinygrad.runtime import ops_nv, ops_qcom

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, dtype=np.float32)


def copy():
    data = random.integers(0, 2**31, 3 << 20, dtype=np.int32)  # several staging buffers, and huge pages
    np.testing.assert_array_equal(Tensor(data).realize().numpy(), data)


def add():
    a, b = normal(1000), normal(1000)
    np.testing.assert_array_equal((Tensor(a) + Tensor(b)).numpy(), a + b)


def matmul():
    a, b = normal(64, 96), normal(96, 32)
    np.testing.assert_allclose((Tensor(a) @ Tensor(b)).numpy(), a @ b, atol=1e-4)


def softmax():
    x = normal(8, 512)
    np.testing.assert_allclose(Tensor(x).softmax().numpy(), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-4)


def replay():
    """From its third call on, the kernels run from a prepared indirect buffer."""
    step = TinyJit(lambda x: ((x * 2).contiguous() + 1).contiguous().sum(1).realize())
    for _ in range(5):
        x = normal(16, 64)
        np.testing.assert_allclose(step(Tensor(x).realize()).numpy(), (x * 2 + 1).sum(1), atol=1e-4)


def train():
    """Steps of SGD on a perceptron with one hidden layer, against the same steps in NumPy."""
    x, y, rate = normal(32, 16), normal(32, 4), 0.1
    first, second = normal(16, 32) / 4, normal(32, 4) / 4
    weights = [Tensor(first.copy()), Tensor(second.copy())]
    optimiser = nn.optim.SGD(weights, lr=rate)

    @TinyJit
    def step(x, y):
        optimiser.zero_grad()
        loss = ((x @ weights[0]).relu() @ weights[1] - y).square().mean().backward()
        return loss.realize(*optimiser.schedule_step())

    losses = []
    for _ in range(8):
        with Context(TRAINING=1):
            losses.append(step(Tensor(x).realize(), Tensor(y).realize()).item())
        hidden = np.maximum(x @ first, 0)
        error = hidden @ second - y
        assert losses[-1] == pytest.approx(np.square(error).mean(), rel=1e-4)
        slope = 2 * error / error.size
        first, second = first - rate * x.T @ (slope @ second.T * (hidden > 0)), second - rate * hidden.T @ slope
    assert losses[-1] < losses[0] / 2
    np.testing.assert_allclose(weights[0].numpy(), first, atol=1e-4)
    np.testing.assert_allclose(weights[1].numpy(), second, atol=1e-4)


def reduction():
    """With so few results, the threads of a workgroup meet in shared memory."""
    x, whole = normal(4, 4096), random.integers(-1000, 1000, 2048, dtype=np.int32)
    np.testing.assert_allclose(Tensor(x).sum(1).numpy(), x.sum(1), atol=1e-3)
    np.testing.assert_array_equal(Tensor(x).max(1).numpy(), x.max(1))
    assert Tensor(whole).sum().item() == whole.sum()


def convolution():
    x, weights = normal(1, 16, 16, 16), normal(16, 16, 3, 3)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    expected = np.maximum(np.einsum("nchwyx,ocyx->nohw", windows, weights), 0)
    np.testing.assert_allclose(Tensor(x).conv2d(Tensor(weights), padding=1).relu().numpy(), expected, atol=1e-4)


def half():
    """No product is a denormal, which an Adreno 630 would flush."""
    a, b = (np.copysign(np.abs(x) + 0.01, x).astype(np.float16) for x in normal(2, 32, 32))
    np.testing.assert_array_equal((Tensor(a) * Tensor(b)).numpy(), a * b)
    products = (a[:, :, None] * b).astype(np.float32)
    np.testing.assert_allclose((Tensor(a) @ Tensor(b)).numpy(), products.sum(1), rtol=2**-10, atol=1e-3)


def textures():
    """On an Adreno only, and with IMAGE set."""
    programs, load = [], ops_qcom.QCOMProgram.__init__
    with mock.patch.object(ops_qcom.QCOMProgram, "__init__", lambda *all: (load(*all), programs.append(all[0]))[0]):
        convolution()
        matmul()
    assert any(program.tex_cnt for program in programs), "no kernel read a texture"


def fault():
    """Over PCI only: tinygrad's own decoding of the interrupt and the hub's status must find the page."""
    device, x = Device["AMD"], Tensor(normal(1024)).realize()
    device.synchronize()
    driver, page = device.iface.dev_impl, x.uop.buffer._buf.va_addr
    driver.mm.unmap_range(page, 4096)
    driver.mm.on_range_mapped()  # its TLB flush
    (x + 1).realize()
    # Its handler drops an interrupt that arrives while it runs, so that must come first.
    wait_cond(lambda: driver.regIH_RB_WPTR.read() != driver.regIH_RB_RPTR.read(), timeout_ms=30_000)
    with contextlib.redirect_stdout(io.StringIO()) as report, pytest.raises(RuntimeError, match="hang"):
        device.synchronize()
    for expected in ("src=UTCL2_FAULT", "'rw': 0", f"}} {page:#x}"):
        assert expected in report.getvalue(), report.getvalue()
    matmul()  # after its reset of the MEC


def nv_fault():
    """tinygrad's own report, from RM's debugger, must name the page and the access."""
    device, x = Device["NV"], Tensor(normal(1024)).realize()
    device.synchronize()
    buffer = x.uop.buffer._buf
    unmap = ops_nv.nv_gpu.UVM_UNMAP_EXTERNAL_PARAMS(base=buffer.va_addr, length=4096, gpuUuid=device.iface.gpu_uuid)
    device.iface.uvm(ops_nv.nv_gpu.UVM_UNMAP_EXTERNAL, unmap)
    (x + 1).realize()
    # Its own wait takes 30 s to give up, and only then asks the debugger.
    command = ops_nv.nv_gpu.NV83DE_CTRL_CMD_DEBUG_READ_MMU_FAULT_INFO
    faults = ops_nv.nv_gpu.NV83DE_CTRL_DEBUG_READ_MMU_FAULT_INFO_PARAMS()
    wait_cond(lambda: device.iface.rm_control(device.debugger, command, faults).count, value=1, timeout_ms=30_000)
    assert device.timeline_signal.value < device.timeline_value - 1
    with pytest.raises(RuntimeError, match=rf"MMU fault: 0x{buffer.va_addr:X} \| NV_PFAULT_FAULT_TYPE_P[DT]E \| READ"):
        device.on_device_hang()
    device.timeline_signal.value = device.timeline_value - 1  # it cannot recover, and would wait again at exit


CHECKS = {
    check.__name__: check
    for check in (copy, add, matmul, softmax, replay, train, reduction, convolution, half, textures, fault, nv_fault)
}


def run(names):
    device = Device[Device.DEFAULT]
    interface = "KGSL" if Device.DEFAULT == "QCOM" else type(device.iface).__name__.removesuffix("Iface")
    print(interface, device.arch.partition(",")[0])
    for name in names:
        CHECKS[name]()
        print(name, "is right")
