"""The loads that a wave has issued and not waited for, and the handlers that keep that table under `sanitize`."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import U16, U32, U64, Type, Value, where
from baregpu.mockgpu.engine.state import Status
from baregpu.mockgpu.engine.steps import StepBuilder
from baregpu.mockgpu.rdna import layout

ROWS = 32  # A load that finds none free is not checked.
MAX_LATER = 64  # No counter goes this high, so a load with as many behind it has arrived.
# Each column is a vector. A row is free if its queue is 0.
_COLUMNS = {"queue": U16, "later": U16, "first": U16, "end": U16, "origin": U64, "lanes": U64}
assert ROWS * sum(column.bits // 8 for column in _COLUMNS.values()) == layout.IN_FLIGHT_BYTES


class Early(NamedTuple):
    """What a failed check packs in the worker's `fault_access`. Its `fault_address` is the load's label."""

    queue: int
    later: int  # Instructions that have entered its queue behind it
    half: int  # Of the register

    @staticmethod
    def unpack(packed: int) -> Early:
        return Early(*struct.unpack("<BBH", packed.to_bytes(4, "little")))


def emit_in_flight(s: StepBuilder, action: str, *words: str) -> None:
    _ACTIONS[action](_Table(s, s.wave.address + layout.IN_FLIGHT), *words)


class _Table:
    def __init__(self, s: StepBuilder, address: Value) -> None:
        self.s = s
        self._columns: dict[str, Value] = {}
        for name, column in _COLUMNS.items():
            self._columns[name], address = address, address + ROWS * column.bits // 8

    def __getitem__(self, name: str) -> Value:
        return self.s.load(self._columns[name], _COLUMNS[name], ROWS)

    def __setitem__(self, name: str, values: Value) -> None:
        self.s.store(self._columns[name], values)

    def clear(self) -> None:
        self["queue"] = self.s.constant(0, U16, ROWS)

    def follow(self) -> None:
        later = self["later"] + self._in(self._field()).to(U16)
        self["later"], self["queue"] = later, where(later < MAX_LATER, self["queue"], 0)

    def wait(self) -> None:
        self["queue"] = where(self._in(self._field()) & (self["later"] >= self._field()), 0, self["queue"])

    def add(self, which_lanes: str) -> None:
        s = self.s
        row = {name: self._field() for name in ("queue", "first", "end")} | {"origin": s.field(U64)}
        lanes = self._lanes(which_lanes)
        free = self["queue"].eq(0).to_mask()
        with s.when(free.ne(0)):
            index = n.trailing_zeros(free).to(U64)
            for name, value in (row | {"later": s.constant(0, U16), "lanes": lanes}).items():
                s.store(self._columns[name] + index * (value.type.bits // 8), value)

    def check(self, *lanes_of_operands: str) -> None:
        with self.s.when(self["queue"].ne(0).to_mask().ne(0)):
            for which_lanes in lanes_of_operands:
                self._check_operand(which_lanes)

    def _check_operand(self, which_lanes: str) -> None:
        s = self.s
        queues, first, end, lanes = self._field(), self._field(), self._field(), self._lanes(which_lanes)
        overlapping = self._in(queues) & (self["first"] < end) & (self["end"] > first)
        with s.when(overlapping.to_mask().ne(0), rarely=True):
            early = (overlapping & (self["lanes"] & lanes).ne(0)).to_mask()
            with s.when(early.ne(0)):
                row = {name: self[name].lane(n.trailing_zeros(early)) for name in _COLUMNS}
                details = n.join(row["queue"] | row["later"] << 8, n.maximum(row["first"], first))
                s.worker["fault_address"], s.worker["fault_access"] = row["origin"], details.to(U64)
                s.worker["fault_lane"] = n.trailing_zeros(row["lanes"] & lanes).to(U64)
                s.fail(Status.NOT_AWAITED)

    def _field(self) -> Value:
        return self.s.field().to(U16)

    def _in(self, queues: Value) -> Value:
        return (self["queue"] & queues).ne(0)

    def _lanes(self, which: str) -> Value:
        """All, the active ones, or those of them whose flat address is `inside` or `outside` LDS."""
        s = self.s
        if which in ("all", "active"):
            return s.constant(-1) if which == "all" else s.mask.to(U64)
        high_words = s.load(s.register(), U32, s.lanes)
        inside = high_words.eq((s.dispatch["shared_window"] >> 32).to(U32)).view(Type("u", s.lanes), 0)
        return (s.mask & (inside if which == "inside" else ~inside)).to(U64)


_ACTIONS: dict[str, Callable[..., None]] = {
    action.__name__: action for action in (_Table.clear, _Table.follow, _Table.wait, _Table.add, _Table.check)
}
