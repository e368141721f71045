"""`baregpu selftest`: each rung needs only those below it, so the first that fails names the broken part."""

import argparse
import json
import platform
import time
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

import baregpu as bg
from baregpu import machine
from baregpu.cli.devices import open_device
from baregpu.compiler.pipeline import compile_tile
from baregpu.compiler.tile.expr import index_value
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.errors import Error
from baregpu.core.image import KernelImage
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.device import Device

TIMEOUT_SECONDS = 10
PATTERN = np.arange(1 << 14, dtype=np.uint32)


def expect(actual: Any, wanted: Any) -> None:
    actual, wanted = np.ravel(actual), np.ravel(wanted)
    if (wrong := np.flatnonzero(actual != wanted)).size:
        first = wrong[0]
        raise Error(
            f"{wrong.size} of {wanted.size} values are wrong; number {first} is {actual[first]}, not {wanted[first]}"
        )


def words(buffer: Buffer) -> Any:
    return np.frombuffer(buffer.read(), np.uint32)


def host_buffer(device: Device, content: Any) -> Buffer:
    buffer = device.alloc(PATTERN.nbytes, host=True)
    buffer.write(np.broadcast_to(np.asarray(content, np.uint32), PATTERN.shape))
    return buffer


def map_host_memory(device: Device) -> None:
    expect(words(host_buffer(device, PATTERN)), PATTERN)


def signal_from(queue: str) -> Callable[[Device], None]:
    def rung(device: Device) -> None:
        done = device.signal()
        device.submit(device.commands(queue).signal(done, 7)).wait(TIMEOUT_SECONDS)
        expect(done.value, 7)

    return rung


def copy_on(queue: str) -> Callable[[Device], None]:
    def rung(device: Device) -> None:
        there, back = device.alloc(PATTERN.nbytes), host_buffer(device, 0)
        commands = device.commands(queue).copy(there, host_buffer(device, PATTERN)).fill(there[:64], 0xFF)
        device.submit(commands.copy(back, there)).wait(TIMEOUT_SECONDS)
        expect(words(back), np.where(PATTERN < 16, 0xFFFFFFFF, PATTERN))

    return rung


def wait_across_queues(device: Device) -> None:
    for first, second in (("copy", "compute"), ("compute", "copy")):
        ready, there, back = device.signal(), device.alloc(PATTERN.nbytes), host_buffer(device, 0)
        consumer = device.submit(device.commands(second).wait(ready, 1).copy(back, there))
        device.submit(device.commands(first).copy(there, host_buffer(device, PATTERN)).signal(ready, 1))
        consumer.wait(TIMEOUT_SECONDS)
        expect(words(back), PATTERN)


def read_timestamps(device: Device) -> None:
    for queue in ("compute", "copy"):
        commands = device.commands(queue)
        before = commands.timestamp()
        after = commands.fill(device.alloc(1 << 20), 0).timestamp()
        device.submit(commands).wait(TIMEOUT_SECONDS)
        if not 0 < after.seconds - before.seconds < TIMEOUT_SECONDS:
            raise Error(f"on the {queue} queue, a fill of 1 MiB ran from {before.seconds} s to {after.seconds} s")


def counting_kernel(device: Device, count: int) -> KernelImage:
    """Writes 0, 1, 2... to its one argument. `count` is a multiple of 64."""
    kernel = TileKernel("count", grid=(count // 64, 1, 1), block=(64, 1, 1))
    position = kernel.group() * 64 + kernel.thread()
    kernel.store(kernel.pointer(bg.uint32, count, writable=True), position, index_value(position, bg.uint32))
    return compile_tile(kernel, device.chip)


def run_kernel(device: Device) -> None:
    image, result = counting_kernel(device, PATTERN.size), host_buffer(device, 0)
    commands = device.commands().dispatch(device.load(image.code, image.name), [result], image.grid, image.block)
    device.submit(commands).wait(TIMEOUT_SECONDS)
    expect(words(result), PATTERN)


def multiply_matrices(device: Device) -> None:
    a = (PATTERN[: 96 * 96] % 7).astype(np.float32).reshape(96, 96)
    x = bg.asarray(a, device=device)
    product = x @ x
    bg.eval(product, timeout=TIMEOUT_SECONDS)
    expect(product.numpy(), a @ a)


def replay_graph(device: Device) -> None:
    @bg.jit
    def step(x: bg.Tensor, count: int) -> bg.Tensor:
        return x + bg.sum(x[:count], dtype=bg.uint32)

    for count in (1, 100, 1000):
        result = step(bg.asarray(PATTERN + count, device=device), bg.symbol(count, max=1000))
        bg.eval(result, timeout=TIMEOUT_SECONDS)
        expect(result.numpy(), PATTERN + count + np.sum(PATTERN[:count] + count))


RUNGS: dict[str, Callable[[Device], None]] = {
    "open the device": lambda device: device.check_usable(),
    "map host memory": map_host_memory,
    "signal from the compute queue": signal_from("compute"),
    "signal from the copy queue": signal_from("copy"),
    "copy and fill on the copy queue": copy_on("copy"),
    "copy and fill on the compute queue": copy_on("compute"),
    "wait across queues": wait_across_queues,
    "read timestamps": read_timestamps,
    "run a kernel": run_kernel,
    "multiply matrices": multiply_matrices,
    "replay a graph": replay_graph,
}


def evidence(error: Exception, device: Device | None) -> list[str]:
    """What somebody without the card needs to mend the driver. Empty if the driver has nothing to add."""
    lines = [*getattr(error, "__notes__", []), *(device.report() if device else [])]
    if not isinstance(error, Error | OSError):
        lines += traceback.format_exception(error)
    if lines:
        lines += [f"kernel log: {line}" for line in machine.host().kernel_log()]
        lines.append(f"Python {platform.python_version()} on {platform.platform()}")
    return "\n".join(line.rstrip() for line in lines).splitlines()


def run(options: argparse.Namespace) -> None:
    device, results, failure, report = None, [], None, []
    for rung, climb in RUNGS.items():
        start = time.perf_counter()
        try:
            device = device or open_device(options.device)
            climb(device)
        except Exception as error:  # on unknown hardware, a driver's own bug is as likely as a refusal
            failure, report = " ".join(str(error).splitlines()), evidence(error, device)
        seconds = time.perf_counter() - start
        results.append({"name": rung, "passed": failure is None, "seconds": round(seconds, 4), "error": failure})
        if failure is not None:
            break
        if not options.json:
            print(f"ok  {rung} ({seconds * 1e3:.0f} ms)", flush=True)
    name = device.name if device else options.device
    mock = machine.is_mock(name or "")
    if options.json:
        print(json.dumps({"device": name, "mock": mock, "passed": failure is None, "rungs": results, "report": report}))
    elif failure is None:
        print(f"{name}{' (mock)' * mock} passed all {len(RUNGS)} rungs")
    elif report:
        print("\n".join(report), flush=True)
    if failure is not None:
        raise Error(f"selftest failed at {rung!r}: {failure}")
