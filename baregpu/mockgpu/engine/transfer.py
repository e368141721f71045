"""The general way to memory: lane by lane and piece by piece. Every fault is found here."""

from collections.abc import Iterator
from contextlib import contextmanager

from baregpu.mockgpu.engine.ir import U64, Builder, Value, Variable, where
from baregpu.mockgpu.engine.numerics import minimum
from baregpu.mockgpu.engine.state import MAPPING_BYTES, Dispatch, Fields, Space, Status, Wave, Worker
from baregpu.mockgpu.memory import READ_WRITE, Access

PRIVATE_ELEMENT_BYTES = 4  # Lanes' private memories are interleaved in pieces of this size


class MappingRow:
    def __init__(self, dispatch: Fields, index: Value) -> None:
        row = dispatch["mappings"] + index * MAPPING_BYTES
        self.start, self.end, self.host_address, self.permissions = (row.builder.load(row + 8 * n) for n in range(4))

    def contains(self, address: Value) -> Value:
        return address - self.start < self.end - self.start

    def permits(self, access: Value | int) -> Value:
        return (self.permissions & access).eq(access)


def search(b: Builder, dispatch: Fields, address: Value) -> Value:
    """The index of the only mapping that may contain `address`. The table has at least one row."""
    first, count = Variable(b.constant(0)), Variable(dispatch["mapping_count"])
    with b.loop() as done:
        b.jump_if(count.get() <= 1, done)
        half = count.get() >> 1
        middle = first.get() + half
        first.set(where(MappingRow(dispatch, middle).start <= address, middle, first.get()))
        count.set(count.get() - half)
    return first.get()


def private_offset(offset: Value, lane: Value, lanes: Value | int) -> Value:
    """Where a byte of a lane's private memory lies in its wave's."""
    within = offset & PRIVATE_ELEMENT_BYTES - 1
    return (offset - within) * lanes + lane * PRIVATE_ELEMENT_BYTES + within


def transfer_ir() -> str:
    """`transfer(wave, worker, dispatch, space, access, mask, size)`, which returns 0 or a failing Status.

    Lane n's address is in `Worker.addresses`, and its bytes at n * size in `Worker.data`. With both
    READ and WRITE, for an atomic, nothing is copied: each address is replaced by its host address.
    """
    return _Transfer().function("transfer")


class _Transfer(Builder):
    def __init__(self) -> None:
        super().__init__(7)
        wave, worker, dispatch, self.space, self.access, mask, self.size = self.arguments
        self.wave, self.worker, self.dispatch = Fields(wave, Wave), Fields(worker, Worker), Fields(dispatch, Dispatch)
        with self.each_bit(mask) as self.lane:
            self._move_lane()
        self.leave(0)

    def _move_lane(self) -> None:
        slot = self.worker.at("addresses") + self.lane * 8
        first = self.load(slot)
        moved = Variable(self.constant(0))
        with self.loop() as done:
            host, available = self._resolve(first + moved.get())
            with self.when(self.access.eq(READ_WRITE)):
                misaligned = ((first | host) & self.size - 1).ne(0) | (available < self.size)
                self._fail_if(misaligned, Status.MISALIGNED, first)
                self.store(slot, host)
                self.jump(done)
            data = self.worker.at("data") + self.lane * self.size + moved.get()
            length = minimum(available, self.size - moved.get())
            writing = self.access.eq(Access.WRITE)
            self.copy(where(writing, host, data), where(writing, data, host), length)
            moved.set(moved.get() + length)
            self.jump_if(moved.get().eq(self.size), done)

    def _resolve(self, address: Value) -> tuple[Value, Value]:
        """The host address, and how many bytes (at least one) may be touched from there."""
        dispatch, resolved = self.dispatch, self.new_name()
        host, available, virtual = Variable(address), Variable(self.size), Variable(address)
        with self._inside(Space.SHARED, "shared_window", address) as offset:
            self._fail_if(offset >= dispatch["shared_bytes"], Status.OUTSIDE_SHARED, offset)
            host.set(self.worker["shared"] + offset)
            available.set(dispatch["shared_bytes"] - offset)
            self.jump(resolved)
        with self._inside(Space.PRIVATE, "private_window", address) as offset:
            self._fail_if(offset >= dispatch["private_lane_bytes"], Status.OUTSIDE_PRIVATE, offset)
            interleaved = private_offset(offset, self.lane, dispatch["lanes"])
            virtual.set(self.wave["private_address"] + interleaved)
            available.set(PRIVATE_ELEMENT_BYTES - (offset & PRIVATE_ELEMENT_BYTES - 1))
            host.set(self.wave.address + dispatch["private_offset"] + interleaved)
            self.jump_if(dispatch["private_offset"].ne(0), resolved)
        address = virtual.get()
        row = MappingRow(dispatch, search(self, dispatch, address))
        self._fail_if(~(row.contains(address) & row.permits(self.access)), Status.NO_MAPPING, address)
        host.set(row.host_address + (address - row.start))
        available.set(minimum(available.get(), row.end - address))
        self.place(resolved)
        return host.get(), available.get()

    @contextmanager
    def _inside(self, space: Space, window: str, address: Value) -> Iterator[Value]:
        offset = address - self.dispatch[window]
        through_window = self.space.eq(Space.GENERIC) & (offset < self.dispatch["window_bytes"])
        with self.when(self.space.eq(space) | through_window):
            yield where(through_window, offset, address)

    def _fail_if(self, condition: Value, status: Status, address: Value) -> None:
        with self.when(condition, rarely=True):
            self.worker["fault_address"] = address
            self.worker["fault_access"] = self.access
            self.worker["fault_lane"] = self.lane.to(U64)
            self.leave(status)
