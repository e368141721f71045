"""Opens our NVIDIA driver on a mock card, and listens to what reaches the card's channels."""

import contextlib
import importlib
from typing import NamedTuple

from baregpu.drivers import nv
from baregpu.mockgpu.machine import create_host
from baregpu.mockgpu.nv.channel import Channel
from baregpu.mockgpu.nv.dispatch import Dispatcher
from baregpu.mockgpu.nv.qmd import QmdFormat
from baregpu.mockgpu.nv.unit import Unit, fields


class Launched(NamedTuple):
    kernel: str
    ptx: str
    qmd: dict
    """Each field, by NVIDIA's name."""
    banks: dict
    """The address and size of each valid constant bank."""
    bank: bytes
    """What bank 0 holds."""
    state: dict
    """The compute class's methods that set windows and local memory, by offset."""
    space: object


class Tap:
    def __init__(self, monkeypatch):
        self.methods, self.launches = [], []
        """Methods are (unit, name, fields)."""
        descriptors = {}

        def after(owner, name, listener):
            original = getattr(owner, name)

            def wrapper(*args):
                result = original(*args)
                listener(result, *args)
                return result

            monkeypatch.setattr(owner, name, wrapper)

        def decoded(qmd, form, data):
            descriptors[id(qmd)] = qmd, data

        def launched(launch, dispatcher, qmd, program):
            layout = importlib.import_module(f"baregpu.autogen.nv_qmd{dispatcher._card.qmd_version}").QMD
            space, sizes = dispatcher._space, qmd.shape.bank_bytes
            self.launches.append(
                Launched(
                    program.name,
                    program.ptx,
                    fields(layout, int.from_bytes(descriptors[id(qmd)][1], "little")),
                    {bank: (address, sizes[bank]) for bank, address in qmd.banks.items()},
                    space.read(qmd.banks[0], min(sizes[0], dispatcher._layout.parameters + len(launch.parameters))),
                    dict(dispatcher._context.methods),
                    space,
                )
            )

        def written(_, unit, offset, word):
            method = unit._methods[offset]
            self.methods.append((type(unit).__name__, method.name, fields(method, word)))

        def bound(_, channel, engine, word):
            self.methods.append((type(engine).__name__, "SET_OBJECT", {"NVCLASS": word}))

        after(QmdFormat, "_decode", decoded)
        after(Dispatcher, "_launch", launched)
        after(Unit, "write", written)
        after(Channel, "_set_object", bound)


@contextlib.contextmanager
def our_device(chip):
    host = create_host(chip, "")
    (candidate,) = nv.probe(host)
    device = candidate.open()
    try:
        yield device
    finally:
        host.exit_process()
