"""Orders the work of several devices, and routes the transfers between them.

A task's stage counts the transfers in the longest chain from it to the end, and the greatest comes first. So
what others wait for runs before what nobody does, and within a stage the devices need nothing of each other.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from baregpu.compiler.graph.memory import ALIGNMENT
from baregpu.compiler.graph.spans import Span, Task, dependencies
from baregpu.core.units import MIB, align_up

CHUNK_BYTES = 4 * MIB
STAGED_CHUNKS = 4
"""The room in a sender's host memory. Three are needed: it sends one ahead, and a chunk never wraps around."""
HOISTED_BYTES = 64 * MIB
"""How much a device may compute before its turn, to fill the time until a transfer arrives."""

Reaches = Callable[[int, int], bool]
"""Whether the first device can use the second one's memory."""


def in_stages(
    tasks: Sequence[Task], homes: Sequence[int], staging: Sequence[int], reaches: Reaches
) -> list[list[Task]]:
    """`homes` has the device of each slot, and `staging` the number of each device's host memory."""
    tasks, staged = list(tasks), set()
    for number, task in enumerate(tasks):
        receiver = homes[task.writes.memory]
        if task.transfer and not reaches(task.device, receiver):
            if reaches(receiver, task.device):
                tasks[number] = task._replace(device=receiver)
            else:
                staged.add(number)

    after = dependencies(tasks)
    depths = [int(task.transfer) for task in tasks]
    for number in reversed(range(len(tasks))):
        for earlier in after[number]:
            far = tasks[earlier].transfer or tasks[earlier].device != tasks[number].device
            depths[earlier] = max(depths[earlier], depths[number] + far)
    groups: defaultdict[int, defaultdict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, task in enumerate(tasks):
        groups[depths[number]][task.device].append(number)

    def device_order(numbers: list[int]) -> list[int]:
        """First what needs none of the latest transfers. A transfer comes right after the kernel that feeds it."""
        places: dict[int, tuple[int, ...]] = {}
        hoisted, any_late = 0, False
        for number in numbers:
            task = tasks[number]
            late = any(tasks[earlier].transfer and depths[earlier] == depths[number] + 1 for earlier in after[number])
            place = max([(late, -1), *(places[earlier] for earlier in after[number] if earlier in places)])
            if task.transfer:
                # Each sender starts with its next neighbour, so that not all send to one receiver at once.
                places[number] = (
                    *place,
                    task.reads[0].memory,
                    (homes[task.writes.memory] - task.device) % len(staging),
                )
                continue
            hoisted += task.writes.nbytes if any_late and not place[0] else 0
            places[number] = (place[0] or hoisted > HOISTED_BYTES, number)
            any_late |= bool(place[0])
        return sorted(numbers, key=places.__getitem__)

    rings = [_Staging(memory) for memory in staging]

    def with_turns(device: int, numbers: list[int]) -> Iterator[tuple[int, Task]]:
        """Devices take turns by their count of transfers, since a copy engine serves others' staged ones too."""
        receivers = defaultdict(list)
        for number in staged.intersection(numbers):
            receivers[tasks[number].reads[0]].append(tasks[number])
        turn = 0
        for number in device_order(numbers):
            task = tasks[number]
            if number not in staged:
                yield turn, task
                turn += 2 * task.transfer
            elif deliveries := receivers.pop(source := task.reads[0], None):  # staged once for all who want it
                for offset in range(0, source.nbytes, CHUNK_BYTES):
                    chunk = rings[device].take(min(CHUNK_BYTES, source.nbytes - offset))
                    yield turn, task._replace(writes=chunk, reads=(source.part(offset, chunk.nbytes),))
                    for each in deliveries:  # after the next chunk has been sent
                        target = each.writes.part(offset, chunk.nbytes)
                        yield turn + 3, Task(homes[target.memory], True, each.step, target, (chunk,))
                    turn += 2

    stages = []
    for depth in sorted(groups, reverse=True):
        turns = [pair for device, numbers in sorted(groups[depth].items()) for pair in with_turns(device, numbers)]
        stages.append([task for _, task in sorted(turns, key=lambda pair: pair[0])])
    return stages


class _Staging:
    def __init__(self, memory: int) -> None:
        self.memory = memory
        self.used = 0

    def take(self, nbytes: int) -> Span:
        offset = align_up(self.used, ALIGNMENT)
        if offset + nbytes > STAGED_CHUNKS * CHUNK_BYTES:
            offset = 0
        self.used = offset + nbytes
        return Span(self.memory, offset, nbytes)
