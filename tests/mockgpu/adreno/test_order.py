"""Under `sanitize`, each of turnip's barriers is enough, and none of its parts can be left out."""

import pytest

from baregpu.autogen import adreno_pm4 as pm4
from baregpu.core.errors import SanitizerError
from tests.mockgpu.adreno.rig import BASE, IDLE, INVALIDATE, Rig, event, move, packet, state

SOURCE, MIDDLE, OUT, SIGNAL = (BASE + 0x10000 * n for n in range(1, 5))
FLUSH = event(pm4.CACHE_FLUSH_TS, SIGNAL, 1)
DONE = event(pm4.RB_DONE_TS, SIGNAL, 1)
AWAIT = packet(pm4.CP_WAIT_MEM_GTE, POLL_ADDR=SIGNAL, REF=1)
WRITES = packet(pm4.CP_WAIT_MEM_WRITES)
WRITERS = {"kernel": move(MIDDLE, SOURCE), "packet": packet(pm4.CP_MEM_WRITE, 7, 7, 7, ADDR=MIDDLE), "cpu": []}
READERS = {"kernel": move(OUT, MIDDLE), "packet": packet(pm4.CP_MEMCPY, DWORDS=1, SRC=MIDDLE, DST=OUT), "cpu": []}


@pytest.mark.parametrize(
    ("writer", "between", "reader", "finding"),
    [
        ("kernel", IDLE, "kernel", None),
        ("kernel", DONE + AWAIT, "kernel", None),
        ("kernel", [], "kernel", "race.*no barrier"),
        ("kernel", FLUSH + INVALIDATE, "kernel", "race.*no barrier"),
        ("kernel", FLUSH + IDLE, "packet", None),
        ("kernel", FLUSH + AWAIT, "packet", None),
        ("kernel", IDLE, "packet", "stale read.*L2 cache back"),
        ("kernel", IDLE + FLUSH, "packet", "stale read.*L2 cache back"),
        ("kernel", FLUSH, "cpu", None),
        ("kernel", DONE, "cpu", "stale read.*L2 cache back"),
        ("kernel", packet(pm4.CP_MEM_WRITE, 1, ADDR=SIGNAL), "cpu", "race.*did not wait"),
        ("packet", WRITES + INVALIDATE + IDLE, "kernel", None),
        ("packet", INVALIDATE + IDLE, "kernel", "stale read.*CP_WAIT_MEM_WRITES"),
        ("packet", WRITES + IDLE, "kernel", "stale read.*invalidated the reader's L2"),
        ("packet", WRITES, "packet", None),
        ("packet", [], "packet", "stale read.*CP_WAIT_MEM_WRITES"),
        ("cpu", INVALIDATE + IDLE, "kernel", None),
        ("cpu", IDLE, "kernel", "stale read.*invalidated the reader's L2"),
        ("cpu", IDLE + INVALIDATE, "kernel", "stale read.*invalidated the reader's L2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_barriers(writer, between, reader, finding):
    rig = Rig(sanitize=True)
    sanitizer = rig.fabric.sanitizer
    sanitizer.shadow.buffers.created(MIDDLE, 12, "middle", block=(MIDDLE, MIDDLE + 256), cpu_address=None)
    rig.space.store32(SOURCE, 7)
    rig.submit(state() + move(MIDDLE + 8, SOURCE) + FLUSH + IDLE + event(pm4.RB_DONE_TS, SIGNAL, 0))
    sanitizer.order.cpu_awaited(SIGNAL)

    def run():
        if writer == "cpu":
            sanitizer.cpu_access(MIDDLE, 4, write=True)
            rig.space.store32(MIDDLE, 7)
        rig.submit(state() + WRITERS[writer] + between + READERS[reader])
        if reader == "cpu":
            sanitizer.order.cpu_awaited(SIGNAL)
            sanitizer.cpu_access(MIDDLE, 4, write=False)
        rig.fabric.reports.check()

    if finding:
        with pytest.raises(SanitizerError, match=finding):
            run()
    else:
        run()
        assert rig.words(MIDDLE if reader == "cpu" else OUT) == [7]
