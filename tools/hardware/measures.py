"""The benchmarks. Each checks its results, and returns figures by name."""

import hashlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import baregpu as bg
from baregpu.cli import bench, timing
from baregpu.cli.selftest import counting_kernel, expect
from baregpu.core.units import MIB
from baregpu.drivers.nv.cuda.baseline import launch_seconds
from baregpu.drivers.nv.cuda.device import CudaDevice
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.device import Device

Figures = dict[str, float | str]

LAUNCH = "Host time of a launch, µs"
ROUND_TRIP = "Launch and wait, µs"
REPLAY = "Host time to replay 1,000 kernels, µs"
CHAINED = "Each of 1,000 small kernels in a row, µs"
UPLOAD, DOWNLOAD, LOCAL = "Host to device, GB/s", "Device to host, GB/s", "Device to device, GB/s"
LOCAL_COMPUTE = "Device to device on the compute queue, GB/s"
MATMUL = f"float32 matmul of {bench.MATMUL_SIZE}³, GFLOP/s"
ERROR = "Greatest error of a small network"
DIGEST = "Digest of its results"

BURST = 100
CHAIN = 1000
COPY_BYTES = 256 * MIB
TOLERANCE = 1e-4


def launches(device: Device) -> Figures:
    """In a burst each launch has commands of its own, so that none waits for an earlier one."""
    image, result = counting_kernel(device, 64), device.alloc(256)
    kernel = device.load(image.code, image.name)
    burst = [device.commands().dispatch(kernel, [result], image.grid, image.block) for _ in range(BURST)]

    def host_seconds() -> float:
        start = time.perf_counter()
        for commands in burst:
            device.submit(commands)
        spent = time.perf_counter() - start
        device.synchronize()
        return spent / BURST

    launch, round_trip = timing.median_of(host_seconds), timing.median_seconds(lambda: device.submit(burst[0]).wait())
    expect(np.frombuffer(result.read(), np.uint32), np.arange(64))
    (replay,) = bench.replay_host_seconds(device, (1000,))
    figures: Figures = {LAUNCH: launch * 1e6, ROUND_TRIP: round_trip * 1e6, REPLAY: replay * 1e6}
    chain = device.commands()
    for _ in range(CHAIN):
        chain.dispatch(kernel, [result], image.grid, image.block)
    figures[CHAINED] = timing.median_seconds(lambda: device.submit(chain).wait()) / CHAIN * 1e6
    if isinstance(device, CudaDevice):
        # Our own launch there only writes a ring, and a thread of ours then calls libcuda.
        figures[LAUNCH] = launch_seconds(device) * 1e6
    return figures


def copies(device: Device) -> Figures:
    pattern = np.arange(COPY_BYTES // 4, dtype=np.uint32)
    source, back = device.alloc(COPY_BYTES, host=True), device.alloc(COPY_BYTES, host=True)
    first, second = device.alloc(COPY_BYTES), device.alloc(COPY_BYTES)
    source.write(pattern)

    def rate(dst: Buffer, src: Buffer, queue: str = "copy") -> float:
        commands = device.commands(queue).copy(dst, src)
        return COPY_BYTES / 1e9 / timing.median_seconds(lambda: device.submit(commands).wait())

    figures: Figures = {UPLOAD: rate(first, source), LOCAL: rate(second, first)}
    device.submit(device.commands().fill(first, 0)).wait()
    figures |= {LOCAL_COMPUTE: rate(first, second, "compute"), DOWNLOAD: rate(back, first)}
    expect(np.frombuffer(back.read(), np.uint32), pattern)
    return figures


def network(xp: Any, x: Any, w: Any) -> Any:
    """A matmul, transcendentals and two reductions, in any array library."""
    scores = xp.exp(xp.tanh(x @ w))
    shares = scores / xp.sum(scores, axis=1, keepdims=True)
    return xp.log(shares) - xp.mean(x, axis=1, keepdims=True)


def network_inputs() -> Any:
    return np.random.default_rng(0).standard_normal((2, 300, 300), np.float32) / 8


def network_error(result: Any) -> float:
    error = float(np.max(np.abs(result - network(np, *network_inputs().astype(np.float64)))))
    if not error <= TOLERANCE:
        raise bg.Error(f"a small network's results are up to {error:.3g} from NumPy's")
    return error


def arithmetic(device: Device) -> Figures:
    result = network(bg, *(bg.asarray(values, device=device) for values in network_inputs())).numpy()
    digest = hashlib.sha256(result.tobytes()).hexdigest()[:12]
    return {MATMUL: bench.matmul(device)["gflops"], ERROR: network_error(result), DIGEST: digest}


MEASURES: dict[str, Callable[[Device], Figures]] = {"launches": launches, "copies": copies, "arithmetic": arithmetic}
