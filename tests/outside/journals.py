"""Running each driver on a mock PCI card, and what differs between the journals that they leave."""

import functools
import json
import sys
import tempfile
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

from baregpu.autogen import nv_regs
from baregpu.mockgpu.amd.pci.asic import ASICS, bindings
from baregpu.mockgpu.pci.journal import JOURNAL_ENTRIES, Entry
from tests.machines import run_command, run_python
from tests.mockgpu.run.launch import MOCK_RUN
from tests.outside.peer.__main__ import RESULT_CHECKS, interface_of

CHIPS = tuple(ASICS)
OUR_PROGRAM = """
    import json
    import numpy as np
    import baregpu as bg
    from baregpu.machine import host

    a, b = np.random.default_rng(0).standard_normal((2, 64, 64), dtype=np.float32)
    product = bg.asarray(a, device="{device}") @ bg.asarray(b, device="{device}")
    np.testing.assert_allclose(product.numpy(), a @ b, atol=1e-4)
    print(json.dumps(list(host().cards[0].journal)))
"""


def _entries(text):
    entries = [Entry(*entry) for entry in json.loads(text)]
    assert len(entries) < JOURNAL_ENTRIES, "the journal has lost its start"
    return entries


def run_ours(chip, options):
    """The card's journal, once baregpu has computed a right result on it."""
    program = OUR_PROGRAM.format(device="amd:0" if chip in CHIPS else "nv:0")
    return _entries(run_python(program, MOCKGPU=f"{chip}:pci", MOCKGPU_OPTIONS=options))


def run_peer(machine, options, checks=RESULT_CHECKS, flags=()):
    """tinygrad must compute right results, through the interface that the machine calls for.

    Returns what `mock run` said.
    """
    prefix = [] if machine.endswith(":pci") else [*MOCK_RUN, sys.executable]
    arguments = [*prefix, "-m", "tests.outside.peer", *checks, *flags]
    result = run_command(arguments, MOCKGPU=machine, MOCKGPU_OPTIONS=options)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr  # a failure while it shuts the card down leaves the status alone
    opened = f"{interface_of(machine)} {machine.partition(':')[0]}"
    assert result.stdout.splitlines() == [opened, *(f"{check} is right" for check in checks)]
    return [line for line in result.stderr.splitlines() if line.startswith("mockgpu:")]


def run_tinygrad(chip, options, checks=RESULT_CHECKS):
    """The card's journal, once tinygrad has computed right results on it."""
    with tempfile.NamedTemporaryFile() as file:
        run_peer(f"{chip}:pci", options, checks, flags=["--journal", file.name])
        return _entries(Path(file.name).read_text())


def named(journal, kind):
    return [entry.name for entry in journal if entry.kind == kind]


def _values(journal):
    """All the values that went to each register or with each message; for firmware, its size."""
    values = defaultdict(set)
    for kind, name, value in journal:
        values[name if kind == "write" else f"{kind} {name}"].add(value)
    return values


def _fields(name, register, values):
    """The values of each field. Bits that the header does not name count as one more."""
    fields = {f"{name}.{key}": set(map(field.decode, values)) for key, field in register.fields.items()}
    unnamed = f"{name}.unnamed" if fields else name
    return fields | {unnamed: {value & ~register.mask for value in values}}


def _show(values):
    return " ".join(f"{value:#x}" if value > 9 else str(value) for value in sorted(values))


def _register(chip, name):
    """NVIDIA's journal names a register after its falcon, and an array's element by its index."""
    if chip not in CHIPS:
        return vars(nv_regs).get(name.rpartition(".")[2].partition("(")[0].removeprefix("NV_"))
    return _amd_registers(chip).get(name)


@functools.cache
def _amd_registers(chip):
    modules = {block.registers for block in ASICS[chip].blocks.values() if block.registers}
    return {register.name: register for module in modules for register in bindings(module).REGISTERS}


def differences(chip, ours, theirs):
    """A line for each thing that only one driver uses, and for each field or argument whose values differ."""
    ours, theirs = _values(ours), _values(theirs)
    lines = [f"only baregpu: {name}" for name in ours.keys() - theirs.keys()]
    lines += [f"only tinygrad: {name}" for name in theirs.keys() - ours.keys()]
    for name in ours.keys() & theirs.keys():
        register = _register(chip, name)
        our_parts, their_parts = (
            _fields(name, register, values[name]) if register else {name: values[name]} for values in (ours, theirs)
        )
        lines += [
            f"{part}: baregpu {_show(values)}, tinygrad {_show(their_parts[part])}"
            for part, values in our_parts.items()
            if values != their_parts[part]
        ]
    return sorted(lines)


def assert_explained(lines, explanations, chip):
    """Each line needs a pattern among the explanations, and each pattern a line."""
    patterns = [pattern for entry in explanations for key in ("both", chip) for pattern in entry.get(key, [])]
    unexplained = [line for line in lines if not any(fnmatchcase(line, pattern) for pattern in patterns)]
    stale = [pattern for pattern in patterns if not any(fnmatchcase(line, pattern) for line in lines)]
    assert not unexplained + stale, "\n".join(["Unexplained:", *unexplained, "Stale:", *stale])
