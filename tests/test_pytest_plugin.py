"""The plugin, as another project meets it."""

import sys
import textwrap

from tests.machines import run_command
from tests.mockgpu.run.launch import mock_run


def run_pytest(folder, source, *flags):
    (folder / "pytest.ini").write_text("[pytest]\naddopts = --strict-markers\n")
    (folder / "test_theirs.py").write_text(textwrap.dedent(source))
    result = run_command(["-m", "pytest", "-q", str(folder), *flags], MOCKGPU=None)
    return result.returncode, result.stdout + result.stderr


def test_the_fixture_gives_each_test_the_machine_that_it_names(tmp_path):
    source = """
        import os, pytest, baregpu as bg

        def test_default(mockgpu):
            x = bg.ones(3)
            assert x.device is mockgpu and bg.sum(x).item() == 3 and os.environ["MOCKGPU"] == "gfx1100"

        @pytest.mark.parametrize("mockgpu", ["gfx1201*2"], indirect=True)
        def test_parameter(mockgpu):
            assert "gfx1201" in repr(bg.device("amd:1"))

        def test_without():
            assert "MOCKGPU" not in os.environ

        @pytest.mark.mockgpu("gfx1100", options="sanitize")
        def test_a_race_that_nobody_waits_for(mockgpu):
            buffer = mockgpu.alloc(64)
            for commands in [mockgpu.commands(queue).fill(buffer, 1) for queue in ("compute", "copy")]:
                mockgpu.submit(commands)

        @pytest.mark.mockgpu(options="sanitize")
        def test_after_the_race(mockgpu):
            assert bg.sum(bg.ones(3)).item() == 3
    """
    status, output = run_pytest(tmp_path, source)
    assert status == 1 and "5 passed, 1 error" in output, output
    assert "teardown of test_a_race_that_nobody_waits_for" in output and "SanitizerError" in output


def test_the_flag_shows_the_machine_to_every_library(tmp_path):
    source = """
        import os, baregpu as bg

        def test_files():
            os.close(os.open("/dev/kfd", os.O_RDWR))
            assert os.environ["MOCKGPU_OPTIONS"] == "vram=1G"

        def test_ours(mockgpu):
            assert "gfx1201" in repr(mockgpu)
    """
    status, output = run_pytest(tmp_path, source, "--mockgpu=gfx1201", "--mockgpu-options=vram=1G")
    assert status == 0 and "2 passed" in output, output


def test_a_bad_flag_is_one_line(tmp_path):
    status, output = run_pytest(tmp_path, "", "--mockgpu=gfx9999")
    assert status == 4 and "unknown chip 'gfx9999'" in output and "Traceback" not in output


def test_the_flag_in_addopts_overrides_an_enclosing_run_and_ignores_the_projects_modules(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --mockgpu=gfx1201 --import-mode=importlib\n")
    (tmp_path / "elftools.py").write_text("raise SystemExit('the project has a module of this name')")
    properties = "/sys/class/kfd/kfd/topology/nodes/1/properties"
    (tmp_path / "test_theirs.py").write_text(f"def test_chip(): assert '120001' in open({properties!r}).read()")
    result = mock_run("env", "-C", tmp_path, sys.executable, "-P", "-m", "pytest", "-q", machine="gfx1100")
    assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr
