"""Hands tinygrad's QCOM driver a mock in its own process, so that what its kernels do can be counted.

    python -m tests.outside.peer.qcom SCRIPT RESULT

`run_script` does that, and reads the result.
"""

import os
import pickle
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

from baregpu.mockgpu.counts.results import CODE_BUFFER, KernelCounts, Log
from baregpu.mockgpu.kgsl.ring import Ring
from baregpu.mockgpu.machine import create_host
from tests.machines import run_command
from tests.outside.peer.confine import confine


class Observed(NamedTuple):
    output: str
    kernels: list[KernelCounts]
    """One for each dispatch, under tinygrad's name for the kernel."""
    registers: list[dict[int, int]]
    """By offset, all that the submission had written by each dispatch."""


def run_script(source, options="", timeout=120, **variables):
    """Run Python that uses tinygrad, with variables such as IMAGE="2". The mock must have nothing to report."""
    with tempfile.TemporaryDirectory() as folder:
        script, result = Path(folder, "script.py"), Path(folder, "result")
        script.write_text(textwrap.dedent(source))
        ran = run_command(["-m", __name__, script, result], timeout, MOCKGPU_OPTIONS=options, **variables)
        assert ran.returncode == 0, ran.stderr
        return Observed(ran.stdout, *pickle.loads(result.read_bytes()))


def record_registers():
    """A list that from now on grows with each dispatch on an Adreno of this process, whoever drives it."""
    journal, run_kernel = [], Ring.run_kernel

    def recording(ring, *arguments):
        journal.append(dict(ring.registers))
        run_kernel(ring, *arguments)

    Ring.run_kernel = recording
    return journal


def connect(host):
    """Replace the file that tinygrad opens, and name its kernels as hcq would."""
    from tinygrad.runtime import ops_qcom

    mappings, load = {}, ops_qcom.QCOMProgram.__init__

    class File(ops_qcom.FileIOInterface):
        def __init__(self, path, flags):
            self.file = host.open(path)

        def ioctl(self, request, argument):
            return self.file.ioctl(request, argument)

        def mmap(self, start, size, protection, flags, offset):
            mapping = self.file.map(offset, size)
            mappings[mapping.address] = mapping
            return mapping.address

        @staticmethod
        def munmap(address, size):
            mappings.pop(address).unmap()

    def load_and_name(program, *arguments):
        load(program, *arguments)
        host.buffers.created("qcom:0", program.lib_gpu.va_addr, program.lib_gpu.size, CODE_BUFFER + program.name)

    ops_qcom.FileIOInterface, ops_qcom.QCOMProgram.__init__ = File, load_and_name


def main(script, result):
    confine("KGSL")
    host = create_host("a630", os.environ.get("MOCKGPU_OPTIONS", ""))
    host.fabric.log, journal = Log(host.buffers.name_at), record_registers()
    host.fabric.reports.listen(host.log.add)
    connect(host)
    from tinygrad import Device

    try:
        exec(compile(Path(script).read_text(), script, "exec"), {"__name__": "__main__"})
        Device["QCOM"].synchronize()
    finally:
        for line in host.kernel_log():
            print("mock:", line, file=sys.stderr)
    Path(result).write_bytes(pickle.dumps((host.fabric.log.kernels, journal)))
    return bool(host.kernel_log())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
