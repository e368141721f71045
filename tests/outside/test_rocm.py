"""AMD's own runtimes, ROCr and HIP, work on real cards. So they must work on the mock, under `mock run`.

Needs gcc, clang 19 with its offload bundler, and the environment .venv/rocm that .ci/run makes.
"""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.machines import ROOT
from tests.mockgpu.run.launch import mock_run

ROCM = ROOT / ".venv/rocm"
SOURCES = Path(__file__).with_name("rocm")
LINKING = [f"-L{ROCM}/lib", f"-Wl,-rpath,{ROCM}/lib", "-Wl,--allow-shlib-undefined"]
COMPUTE_UNITS = {"gfx1100": 96, "gfx1201": 64, "gfx942": 304}
HIP_TOTAL = int((3 * (np.arange((1 << 19) + 77) % 100)).sum())


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The folder with the programs, and a code object for each chip."""
    assert (ROCM / "lib/libamdhip64.so").exists(), f"{ROCM} is missing; .ci/run has the command that makes it"
    folder = tmp_path_factory.mktemp("rocm")
    hip = ["clang++-19", "-xhip", "-O2", "-nogpuinc", "-nogpulib", "-no-hip-rt", "-fhip-new-launch-api"]
    hip.append(f"--offload-arch={','.join(COMPUTE_UNITS)}")
    opencl = ["clang-19", "-O2", "-target", "amdgcn-amd-amdhsa", "-nogpulib", SOURCES / "kernels.cl"]
    for command in (
        ["gcc", f"-I{ROCM}/include", SOURCES / "hsa_client.c", "-ohsa", "-lhsa-runtime64", *LINKING],
        [*hip, SOURCES / "program.hip", "-ohip", "-lamdhip64", *LINKING],
        [*hip, SOURCES / "bugs.hip", "-obugs", "-lamdhip64", *LINKING],
        *([*opencl, f"-mcpu={chip}", f"-o{chip}"] for chip in COMPUTE_UNITS),
    ):
        subprocess.run(command, cwd=folder, check=True)
    return folder


def test_rocr_lists_every_gpu(built):
    result = mock_run(built / "hsa", machine=",".join(COMPUTE_UNITS))
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [f"{chip} with {units} compute units" for chip, units in COMPUTE_UNITS.items()]


@pytest.mark.parametrize(
    ("chip", "options"), [*((chip, "") for chip in COMPUTE_UNITS), ("gfx1100", "bar=small,linux=6.1")]
)
def test_rocr_runs_kernels_through_an_aql_queue(built, chip, options):
    result = mock_run(built / "hsa", built / chip, "reverse_groups", "through_scratch", machine=chip, options=options)
    assert (result.returncode, result.stderr) == (0, "")
    reversed_groups, through_scratch = (list(map(int, line.split())) for line in result.stdout.splitlines()[1:])
    index = np.arange(4096)
    np.testing.assert_array_equal(reversed_groups, 7 * (index ^ 63))
    np.testing.assert_array_equal(through_scratch, 7 * index + index % 32)


def test_rocr_and_the_mock_both_report_a_page_fault(built):
    result = mock_run(built / "hsa", built / "gfx1100", "far_store")
    assert result.returncode != 0
    assert "in kernel 'far_store'" in result.stderr
    assert "write fault at" in result.stderr and "Memory access fault by GPU node-1" in result.stderr


@pytest.mark.parametrize(("kernel", "status"), [("without_barrier", 1), ("reverse_groups", 0)])
def test_the_sanitizer_checks_rocrs_kernels(built, kernel, status):
    """The program itself succeeds both times."""
    result = mock_run(built / "hsa", built / "gfx1100", kernel, options="sanitize")
    assert result.returncode == status and len(result.stdout.splitlines()) == 2
    assert f"race in kernel {kernel!r}" in result.stderr if status else not result.stderr


@pytest.mark.parametrize(("chip", "options"), [*((chip, "") for chip in COMPUTE_UNITS), ("gfx1100", "sanitize")])
def test_a_hip_program_computes(built, chip, options):
    result = mock_run(built / "hip", machine=chip, options=options)
    assert (result.returncode, result.stdout, result.stderr) == (0, f"1 devices, 0 wrong, total {HIP_TOTAL}\n", "")


@pytest.mark.parametrize("chip", ["gfx1201", "gfx942"])
def test_each_bug_of_a_hip_program_gets_one_report_and_its_mended_twin_none(built, chip):
    settings = {"machine": chip, "options": "sanitize", "HSA_DISABLE_FRAGMENT_ALLOCATOR": "1"}
    buggy, mended = mock_run(built / "bugs", **settings), mock_run(built / "bugs", "mended", **settings)
    assert (mended.returncode, mended.stdout, mended.stderr) == (0, "done\n", "")
    assert (buggy.returncode, buggy.stdout) == (1, "done\n")
    expected = [
        r"out-of-bounds access in kernel 'overrun': write .* 0 bytes past the end of allocation 'VRAM' \(4096 bytes",
        r"race in kernel 'count_groups': .* workgroup \(1, 0, 0\)",
        r"race in kernel '_Z7reversePib': .* of shared memory \(1024 bytes\).* no barrier orders them",
        r"out-of-bounds access in kernel 'shared_overrun': write at offset 40 of shared memory \(40 bytes\)",
        r"use after free in kernel 'after_free': write .* at offset 0 of the freed allocation",
        r"the sanitizer found errors",
    ]
    for pattern, line in zip(expected, buggy.stderr.splitlines(), strict=True):
        assert re.search(pattern, line), line


def test_a_c_program_may_fork_and_take_signals_while_it_drives_kfd(tmp_path):
    """It is here for libdrm's headers, which kfd_ioctl.h needs."""
    (tmp_path / "drm").symlink_to(ROCM / "include/libdrm")
    subprocess.run(["gcc", "-I.", SOURCES / "kfd_client.c", "-oclient"], cwd=tmp_path, check=True)
    result = mock_run(tmp_path / "client")
    assert (result.returncode, result.stdout, result.stderr) == (0, "done\n", "")
