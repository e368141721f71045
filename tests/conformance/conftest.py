import textwrap

import pytest

import baregpu as bg
from tests.conformance.kernels import QUEUES
from tests.machines import DEVICES, GPUS, run_python

PREAMBLE = """
import os, signal, threading, time
import numpy as np, pytest
import baregpu as bg
from tests.conformance.kernels import *
device = bg.device()
"""


@pytest.fixture(params=DEVICES, ids=DEVICES.get)
def device(request):
    return bg.device(request.param)


@pytest.fixture(params=GPUS, ids=DEVICES.get)
def gpu(request):
    return bg.device(request.param)


@pytest.fixture(params=QUEUES)
def kind(request):
    return request.param


@pytest.fixture
def gate(device):
    """A signal for work to wait on. It opens at the end, so that a failed test stalls no other."""
    signal = device.signal()
    yield signal
    signal.set(2**32 - 1)
    device.synchronize(30)


@pytest.fixture
def in_process():
    """Runs a program with `device` open, for tests that ruin a device or its process."""
    return lambda device, source: run_python(PREAMBLE + textwrap.dedent(source), 60, BAREGPU_DEVICE=device.name)
