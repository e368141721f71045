"""`state=DIR` with a folder that is damaged, is another machine's, or is being made by somebody else."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from baregpu.core.errors import Error
from baregpu.mockgpu.machine import create_host
from baregpu.mockgpu.pci.storage import exclusive

CARD = "0000:03:00.0"


def visit(folder, options=""):
    create_host("gfx1100:pci", f"state={folder},{options}").exit_process()


@pytest.mark.parametrize("byte", [b"\0", b"\xa5"])
@pytest.mark.parametrize("name", [f"{CARD}/linux", f"{CARD}/config", "0000:02:00.0/config"])
def test_a_damaged_file_is_named(tmp_path, name, byte):
    visit(tmp_path)
    file = tmp_path / name
    file.write_bytes(byte * file.stat().st_size)
    with pytest.raises(Error, match=f"{name} is damaged.*use an empty state folder"):
        visit(tmp_path)


@pytest.mark.parametrize("options", ["bar=small", "vram=8G"])
def test_another_machine_is_refused_and_does_no_harm(tmp_path, options):
    visit(tmp_path)
    with pytest.raises(Error, match="another kind of machine"):
        visit(tmp_path, options)
    visit(tmp_path)


def test_no_file_is_written_through_a_link(tmp_path):
    other = tmp_path / "other"
    other.touch()
    (tmp_path / CARD).mkdir()
    (tmp_path / CARD / "vram").symlink_to(other)
    with pytest.raises(Error, match=r"cannot keep state in .*vram"):
        visit(tmp_path)
    assert other.stat().st_size == 0


def test_machines_are_built_one_at_a_time(tmp_path):
    with ThreadPoolExecutor() as pool:
        with exclusive(str(tmp_path)):
            second = pool.submit(visit, tmp_path)
            with pytest.raises(TimeoutError):
                second.result(timeout=0.5)
            assert not list(tmp_path.iterdir())
        second.result(timeout=60)


@pytest.mark.parametrize("name", ["vram", "config"])
def test_a_lost_file_is_named_every_time(tmp_path, name):
    visit(tmp_path)
    (tmp_path / CARD / name).unlink()
    for _ in range(2):
        with pytest.raises(Error, match=f"{name} is damaged"):
            visit(tmp_path)
