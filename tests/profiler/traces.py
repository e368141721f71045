"""Reads a trace, and holds it to the Trace Event Format as Perfetto's importer applies it.

The rules are those of src/trace_processor/importers/json: what breaks one of them is dropped, or counted as an error.
"""

import json
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal

REQUIRED = {"X": {"name", "ts", "dur"}, "C": {"name", "ts", "args"}, "M": {"name", "args"}, "i": {"name", "ts", "s"}}
METADATA = {"process_name": "name", "thread_name": "name", "process_sort_index": "sort_index"}


@dataclass
class Slice:
    process: str
    track: str
    kind: str
    name: str
    start: int
    end: int
    args: dict


def nanoseconds(microseconds):
    assert type(microseconds) in (int, Decimal)
    assert microseconds >= 0
    assert microseconds * 1000 % 1 == 0
    return int(microseconds * 1000)


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


class Trace:
    def __init__(self, path):
        content = json.loads(path.read_text("utf-8"), parse_float=Decimal, parse_constant=refuse)
        self.metadata, self.events = content["metadata"], content["traceEvents"]
        self.slices, self.counters, self.flows = [], defaultdict(list), []
        self._names, owners, flows = {}, {}, defaultdict(dict)
        for event in self.events:
            assert REQUIRED[event["ph"]] <= set(event), event
            assert all(type(event[key]) is int and 0 < event[key] < 2**31 for key in ("pid", "tid"))
            assert owners.setdefault(event["tid"], event["pid"]) == event["pid"], "a thread has one process"
            assert isinstance(event["name"], str)
            if event["ph"] == "M":
                self._names[event["name"], event["tid"]] = event["args"][METADATA[event["name"]]]
        for event in self.events:
            process = self._names["process_name", event["pid"]]
            if event["ph"] == "X":
                self._add_slice(event, process)
                if "bind_id" in event:
                    (end,) = [key for key in ("flow_out", "flow_in") if event.get(key) is True]
                    assert end not in flows[int(event["bind_id"], 16)]
                    flows[int(event["bind_id"], 16)][end] = self.slices[-1]
            elif event["ph"] == "C":
                (value,) = event["args"].values()
                assert type(value) is int
                assert value >= 0
                self.counters[process.split()[0], event["name"]].append((nanoseconds(event["ts"]), value))
        for ends in flows.values():
            assert ends["flow_out"].start < ends["flow_in"].start, "a flow must begin before it ends"
            self.flows.append((ends["flow_out"], ends["flow_in"]))
        self._check_nesting()
        self.slices.sort(key=lambda each: each.start)

    def _add_slice(self, event, process):
        start, track = nanoseconds(event["ts"]), self._names["thread_name", event["tid"]]
        end = start + nanoseconds(event["dur"])
        self.slices.append(Slice(process, track, event["cat"], event["name"], start, end, event["args"]))

    def _check_nesting(self):
        tracks = defaultdict(list)
        for event, each in zip((event for event in self.events if event["ph"] == "X"), self.slices, strict=True):
            tracks[event["tid"]].append(each)
        for slices in tracks.values():
            open_ends = []
            for each in sorted(slices, key=lambda each: (each.start, -each.end)):
                while open_ends and open_ends[-1] <= each.start:
                    open_ends.pop()
                assert not open_ends or each.end <= open_ends[-1], f"{each} overlaps the end of another slice"
                open_ends.append(each.end)

    def of(self, kind, device=None):
        return [
            each for each in self.slices if each.kind == kind and (device is None or each.process.split()[0] == device)
        ]
