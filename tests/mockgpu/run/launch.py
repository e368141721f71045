"""Starting programs under `baregpu mock run`."""

from tests.machines import run_command

MOCK_RUN = ("-m", "baregpu", "mock", "run", "--")


def mock_run(*command, machine="gfx1100", options=None, **variables):
    return run_command([*MOCK_RUN, *map(str, command)], MOCKGPU=machine, MOCKGPU_OPTIONS=options, **variables)
