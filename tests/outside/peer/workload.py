"""What tinygrad computes on the mock, against NumPy."""

import numpy as np
from tinygrad import Device, Tensor, TinyJit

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


def run():
    device = Device["AMD"]
    print(type(device.iface).__name__, device.arch)
    for check in (copy, add, matmul, softmax, replay):
        check()
        print(check.__name__, "is right")
