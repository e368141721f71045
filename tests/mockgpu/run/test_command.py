"""`mock run` as a command: its refusals, its exit status and its signals."""

import contextlib
import io
import os
import pty
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from baregpu.cli.main import main
from baregpu.mockgpu.run import active, shim
from baregpu.mockgpu.run.processors import PROCESSORS
from tests.machines import ROOT
from tests.mockgpu.client import eventually
from tests.mockgpu.run.launch import MOCK_RUN, mock_run

REPORT_AND_SLEEP = 'exec 3</dev/kfd; echo $$ "${LD_PRELOAD##*:}"; exec sleep 100'


def refusal(capsys, *command):
    assert main(["mock", "run", "--", *map(str, command)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("machine", "command", "expected"),
    [
        ("", "true", "MOCKGPU is not set"),
        ("gfx1100,gfx1201:pci", "true", "not gfx1201:pci"),
        ("gfx9000", "true", "gfx9000"),
        ("1", "no such\ncommand", r"'no such\ncommand' was not found"),
        ("1", __file__, "is not an executable file"),
    ],
)
def test_bad_input_gets_one_line(capsys, monkeypatch, machine, command, expected):
    monkeypatch.setenv("MOCKGPU", machine)
    assert expected in refusal(capsys, command)


@pytest.mark.parametrize("words", [["mock"], ["mock", "run"], ["mock", "run", "--"]])
def test_a_command_is_required(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize(
    ("offset", "value", "expected"), [(56, 1, "statically linked"), (18, 243, "for another processor")]
)
def test_a_program_that_cannot_load_the_shim_is_refused(capsys, monkeypatch, tmp_path, offset, value, expected):
    """With one segment left it names no interpreter; 243 is RISC-V."""
    monkeypatch.setenv("MOCKGPU", "1")
    image = bytearray(Path(shutil.which("true")).read_bytes())
    struct.pack_into("<H", image, offset, value)
    (tmp_path / "program").write_bytes(image)
    (tmp_path / "program").chmod(0o755)
    assert expected in refusal(capsys, tmp_path / "program")


@pytest.mark.parametrize(("text", "expected"), [("#!/missing\n", "the interpreter"), ("true\n", "begins with `#!`")])
def test_a_script_that_linux_cannot_start(tmp_path, text, expected):
    (tmp_path / "script").write_text(text)
    (tmp_path / "script").chmod(0o755)
    result = mock_run(tmp_path / "script")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and expected in line


def test_arguments_and_status_pass_through_and_nothing_is_left(tmp_path):
    awkward = tmp_path / "a b:c"
    awkward.mkdir()
    script = 'test -c /dev/kfd && echo "${LD_PRELOAD##*:}" && printf "%s|" "$@"; exit 37'
    result = mock_run("sh", "-c", script, "sh", "--", "--json", "é $x", TMPDIR=str(awkward))
    library, words = result.stdout.splitlines()
    assert (result.returncode, words, result.stderr) == (37, "--|--json|é $x|", "")
    assert not Path(library).parent.exists() and not list(awkward.iterdir()) and not active()


def children(pid):
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            found += [int(status.parent.name)] * (f"PPid:\t{pid}\n".encode() in status.read_bytes())
    return found


def start(**streams):
    command = [sys.executable, *MOCK_RUN, "sh", "-c", REPORT_AND_SLEEP]
    process = subprocess.Popen(command, cwd=ROOT, env=os.environ | {"MOCKGPU": "1"}, stdout=subprocess.PIPE, **streams)
    pid, library = process.stdout.readline().split()
    return process, int(pid), Path(os.fsdecode(library)).parent


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_command_and_everything_behind_it(number):
    process, _, folder = start(stderr=subprocess.PIPE)
    process.send_signal(number)
    assert process.communicate(timeout=20) == (b"", b"")  # So no process holds these pipes any more.
    assert process.returncode == -number and not folder.exists()


def test_a_client_does_not_outlive_its_server():
    process, _, _ = start(stderr=subprocess.PIPE)
    (server,) = [grandchild for child in children(process.pid) for grandchild in children(child)]
    os.kill(server, signal.SIGKILL)
    assert b"has ended (Killed), so that process is killed" in process.communicate(timeout=20)[1]
    assert process.returncode == -signal.SIGKILL


def test_ctrl_c_ends_the_command():
    keyboard, terminal = pty.openpty()
    name = os.ttyname(terminal)

    def in_the_foreground():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell starts its background jobs with it ignored.
        os.open(name, os.O_RDWR)  # Opening a terminal makes it that of a new session.

    process, pid, folder = start(start_new_session=True, preexec_fn=in_the_foreground)
    eventually(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n")
    os.write(keyboard, b"\x03")
    process.communicate(timeout=20)
    assert process.returncode == -signal.SIGINT and not folder.exists()
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_shim_links_for_each_processor(name):
    elf = ELFFile(io.BytesIO(shim.build(Path("/tmp/folder"), PROCESSORS[name])))
    (dynamic,) = elf.iter_segments("PT_DYNAMIC")
    exported = {symbol.name for symbol in dynamic.iter_symbols() if symbol["st_shndx"] != "SHN_UNDEF"}
    assert elf["e_machine"] == f"EM_{name.upper()}"
    assert {"open", "ioctl", "mmap", "syscall", "dlsym", "__xstat64"} <= exported
