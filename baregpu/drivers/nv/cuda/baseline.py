"""What libcuda itself costs, for the hardware report."""

import statistics

from baregpu.drivers.nv.cuda.api import CallFailed
from baregpu.drivers.nv.cuda.device import CudaDevice
from baregpu.drivers.nv.cuda.feeder import CudaOpcode, library
from baregpu.drivers.nv.cuda.queue import ONE
from baregpu.native.loader import address_of, ffi

LAUNCHES = 200
"""Few enough that none waits for room in the stream."""
ROUNDS = 15


def launch_seconds(device: CudaDevice) -> float:
    """The host's time for one cuLaunchKernel of one thread with one argument: the median of rounds of a native loop."""
    device.synchronize()
    context, target = device.context, device.alloc(8, name="launch target")
    argument = ffi.new("uint64_t[]", [target.address])
    pointers = ffi.new("void *[]", [argument])
    words = [CudaOpcode.LAUNCH, device.clock_kernel.function, address_of(ffi.buffer(pointers)), *ONE, *ONE, 0]
    packet, stream = ffi.new("uint64_t[]", words), context.create_stream()
    time_launches = library(context.api).function("feeder_time_launches", 3)

    def one_round() -> float:
        nanoseconds = time_launches(stream, address_of(ffi.buffer(packet)), LAUNCHES)
        context.api.call("cuStreamSynchronize", stream)
        if nanoseconds < 0:
            raise CallFailed(f"cuLaunchKernel failed with {context.api.describe(-nanoseconds)}")
        return nanoseconds / LAUNCHES / 1e9

    try:
        return statistics.median(context.run("cuLaunchKernel", one_round) for _ in range(ROUNDS))
    finally:
        context.call("cuStreamDestroy_v2", stream)
