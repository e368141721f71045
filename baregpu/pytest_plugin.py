"""Mock GPUs for any project's tests: the flag `--mockgpu` and the fixture `mockgpu`. See docs/testing.md."""

import os
import sys
from collections.abc import Generator, Iterator

import pytest

from baregpu import machine
from baregpu.core import settings
from baregpu.core.errors import Error
from baregpu.hcq.device import Device

DEFAULT_MACHINE = "gfx1100"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mockgpu", "mock GPUs (baregpu)")
    group.addoption("--mockgpu", metavar="MACHINE", help="run all tests on this mock machine, such as gfx1100")
    group.addoption("--mockgpu-options", metavar="OPTIONS", help="its options, such as sanitize,seed=1")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "mockgpu(machine=None, options=None): what the fixture mockgpu runs on")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    """Before a conftest.py can open a GPU, and before pytest redirects the output."""
    flags, inherited = early_config.known_args_namespace, _variables()
    if flags.mockgpu_options is not None:
        os.environ["MOCKGPU_OPTIONS"] = flags.mockgpu_options
    if flags.mockgpu is not None:
        os.environ["MOCKGPU"] = flags.mockgpu
        _enter_machine(early_config, changed=_variables() != inherited)
    return (yield)


def _variables() -> tuple[str | None, str]:
    return settings.mock_machine(), settings.mock_options()


def _enter_machine(config: pytest.Config, changed: bool) -> None:
    """Start again under `baregpu mock run`, so that every library sees the machine. Only we can drive a bare card."""
    from baregpu.mockgpu import run, spec

    try:
        gpus = spec.parse_gpus(os.environ["MOCKGPU"])
        spec.parse_options(settings.mock_options())
    except Error as error:
        raise pytest.UsageError(str(error)) from None
    restartable = list(config.invocation_params.args) == sys.argv[1:]
    # An enclosing run will do, unless the flags name another machine or other options.
    if any(gpu.pci for gpu in gpus) or (run.active() and not (changed and restartable)):
        return
    if not restartable:
        raise pytest.UsageError("--mockgpu cannot restart a program that calls pytest.main; use baregpu mock run")
    python = sys.executable
    # Without -P, the project's own files could take the place of modules that baregpu imports.
    os.execv(python, [python, "-P", "-m", "baregpu", "mock", "run", "--", python, *sys.orig_argv[1:]])


@pytest.fixture
def mockgpu(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[Device]:
    """The first GPU of a mock machine. For this test it is the default device, in subprocesses too."""
    marker = request.node.get_closest_marker("mockgpu")
    spec, options = _marked(*marker.args, **marker.kwargs) if marker else (None, None)
    spec = getattr(request, "param", spec) or settings.mock_machine() or DEFAULT_MACHINE
    options = settings.mock_options() if options is None else options
    with machine.mocked(spec, options):
        monkeypatch.setenv("MOCKGPU", spec)
        monkeypatch.setenv("MOCKGPU_OPTIONS", options)
        monkeypatch.delenv("BAREGPU_DEVICE", raising=False)
        yield machine.device()


def _marked(machine: str | None = None, options: str | None = None) -> tuple[str | None, str | None]:
    return machine, options
