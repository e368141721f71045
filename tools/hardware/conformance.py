"""Runs the conformance suite on one device of this machine, in place of the suite's own mock machine."""

import importlib
import os
import sys

import pytest

from baregpu.core import settings

CANNOT_PREEMPT = ("nv", "qcom")
"""libcuda can preempt a kernel at any instruction, and we cannot. KGSL would reset the GPU."""


class Selection:
    """A pytest plug-in. Tests that take no device build mock machines of their own, and say nothing about this one."""

    def __init__(self, name: str, provoking: bool) -> None:
        self.provoking = provoking
        self.family = name.partition(":")[0]

    def would_hang(self, item: pytest.Item) -> bool:
        """The marker may name the only families for which it holds."""
        marker = item.get_closest_marker("endless")
        return marker is not None and self.family in (marker.args or CANNOT_PREEMPT)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [
            item
            for item in items
            if {"device", "gpu"} & set(getattr(item, "fixturenames", ()))
            and "other" not in getattr(item, "fixturenames", ())  # A second device, of another vendor
            and bool(item.get_closest_marker("provokes")) == self.provoking
            and not self.would_hang(item)
        ]


def run(name: str, *, provoking: bool) -> None:
    machines = importlib.import_module("tests.machines")
    vars(machines).update(
        DEVICES={name: name},
        ENGINES=[name],
        GPUS=[name] * (name != "cpu"),
        NVIDIA=[name] * name.startswith(("nv:", "cuda:")),
        MOCK_MACHINE=settings.mock_machine(),
    )
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Whatever else is installed here has no say.
    options = ["-v", "--tb=short", "--no-header", "--disable-warnings", "-p", "no:cacheprovider"]
    if status := pytest.main(["tests/conformance", *options], [Selection(name, provoking)]):
        sys.exit(int(status))
