import pytest

from baregpu.native.cache import cached


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BAREGPU_CACHE", str(tmp_path / "caché folder"))
    return tmp_path / "caché folder"


def lookup(key, content):
    return cached("things", key, lambda: content)


def test_an_entry_is_built_once_and_kept_private(folder):
    assert [lookup("a", b""), lookup("a", b"again"), lookup("../b", b"other")] == [b"", b"", b"other"]
    assert folder.stat().st_mode & 0o077 == 0
    assert len(list(folder.rglob("*"))) == 3


def test_any_truncation_or_changed_byte_is_a_miss_and_is_mended(folder):
    lookup("a", b"content")
    (path,) = folder.glob("things/*")
    whole = path.read_bytes()
    for place in range(len(whole)):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            assert lookup("a", b"content") == b"content"
            assert path.read_bytes() == whole


def test_an_entry_under_another_name_is_a_miss(folder):
    lookup("a", b"first"), lookup("b", b"second")
    one, other = folder.glob("things/*")
    one.write_bytes(other.read_bytes())
    assert (lookup("a", b"first"), lookup("b", b"second")) == (b"first", b"second")


def test_an_unusable_folder_costs_only_time(folder):
    folder.write_text("a file")
    assert (lookup("a", b"first"), lookup("a", b"second")) == (b"first", b"second")
