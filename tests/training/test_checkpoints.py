import math
import random
import signal

import numpy as np
import pytest
import safetensors.numpy

import baregpu as bg
from baregpu.core.dtypes import DTYPES
from tests.machines import run_command


@pytest.fixture
def path(tmp_path):
    return tmp_path / "état 1.safetensors"


def ones(*shape):
    return bg.asarray(np.ones(shape, np.float32), device="cpu")


def test_every_dtype_and_plain_value_comes_back(engine, path):
    arrays = [np.arange(3).astype(dtype.numpy) for dtype in DTYPES.values()] + [np.zeros((0, 2)), np.array(1.5)]
    plain = {0: (1, 2.5, None), "0": [True, "ü", -math.inf, 2**80], "": {}}
    clashing = {"a.b": ones(1), "a": {"b": ones(2)}, "__metadata__": np.arange(3)[::-1]}
    bg.save({"tensors": [bg.asarray(a, device=engine) for a in arrays], "plain": plain, **clashing}, path)
    state = bg.load(path, engine)
    assert repr(state["plain"]) == repr(plain)
    assert (state["a.b"].shape, state["a"]["b"].shape, state["__metadata__"].tolist()) == ((1,), (2,), [2, 1, 0])
    for found, array in zip(state["tensors"], arrays, strict=True):
        assert (found.device, found.dtype.numpy, found.shape) == (engine, array.dtype, array.shape)
        assert found.numpy().tobytes() == array.tobytes()


def test_the_safetensors_library_reads_ours_and_we_read_its(path):
    bg.save({"model": {"weight": ones(2, 3), "count": np.int8([4])}, "epoch": 3}, path)
    arrays = safetensors.numpy.load_file(path)
    assert {name: each.sum() for name, each in arrays.items()} == {"model.weight": 6, "model.count": 4}
    safetensors.numpy.save_file(arrays, path)
    assert bg.load(path, "cpu")["model.weight"].numpy().tolist() == [[1] * 3] * 2


def test_damage_is_named_or_harmless(path):
    bg.save({"w": ones(4), "epoch": 3}, path)
    whole, chance = path.read_bytes(), random.Random(0)
    for content in (
        b"version https://git-lfs.github.com/spec/v1\n",
        whole + b" ",
        *(whole[:n] for n in (0, 5, 50, -1)),
    ):
        path.write_bytes(content)
        with pytest.raises(bg.Error, match=r"état 1.*(LFS|bytes)"):
            bg.load(path, "cpu")
    refused = 0
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :])
        try:
            state = bg.load(path, "cpu")
        except bg.Error:
            refused += 1
        else:
            assert (state["w"].numpy().tolist(), state["w"].dtype, state["epoch"]) == ([1] * 4, bg.float32, 3)
    assert refused > len(whole) - len('"format":"pt"') - 8


FORMAT_1 = (
    b"\x80\x02\x00\x00\x00\x00\x00\x00"
    rb'{"__metadata__":{"format":"pt","baregpu.version":"1","baregpu.tree":"{\"dict\":['
    rb"[\"model\",{\"dict\":[[\"weight\",{\"tensor\":\"model.weight\"}],[\"half\",{\"tensor\":\"model.half\"}]]}],"
    rb"[\"state\",{\"dict\":[[0,{\"array\":\"state.0\"}]]}],"
    rb'[\"plain\",[{\"tuple\":[\"\\u00e9\",null,true]},-Infinity,3]]]}",'
    rb'"baregpu.crc32":"{\"state.0\": \"b1ca8a13\", \"model.weight\": \"cc78c53f\", \"model.half\": \"b6f50a66\", '
    rb'\"__metadata__\": \"0f982b23\"}"},'
    b'"state.0":{"dtype":"I64","shape":[1],"data_offsets":[0,8]},'
    b'"model.weight":{"dtype":"F32","shape":[1,2],"data_offsets":[8,16]},'
    b'"model.half":{"dtype":"BF16","shape":[1],"data_offsets":[16,18]}}   '
    b"\x07\x00\x00\x00\x00\x00\x00\x00\x00\x00\xc0?\x00\x00\x00\xc0\x00?"
)


def test_format_1_stays_readable(path):
    """Users have such files. When the format changes, add another test and leave these bytes alone."""
    path.write_bytes(FORMAT_1)
    state = bg.load(path, "cpu")
    weight, half, array = *state["model"].values(), state["state"][0]
    assert (list(state), list(state["model"])) == (["model", "state", "plain"], ["weight", "half"])
    assert (weight.dtype, weight.numpy().tolist()) == (bg.float32, [[1.5, -2]])
    assert (half.dtype, half.item()) == (bg.bfloat16, 0.5)
    assert (type(array), array.dtype, array.tolist()) == (np.ndarray, np.int64, [7])
    assert repr(state["plain"]) == "[('é', None, True), -inf, 3]"


def test_a_later_format_is_refused(path):
    safetensors.numpy.save_file({}, path, {"baregpu.version": "2"})
    with pytest.raises(bg.Error, match="format version '2'"):
        bg.load(path, "cpu")


@pytest.mark.parametrize("killed", [False, True])
def test_a_save_that_is_cut_short_leaves_the_old_file(path, killed):
    bg.save({"epoch": 1}, path)
    source = f"""
import resource, signal, numpy, baregpu
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
baregpu.save(numpy.zeros(1 << 20), {str(path)!r})
"""
    result = run_command(["-c", source])
    assert bg.load(path, "cpu") == {"epoch": 1}
    if killed:
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert f"File too large: {str(path)!r}" in result.stderr
        assert list(path.parent.iterdir()) == [path]


def test_a_link_and_the_permissions_stay(path):
    bg.save(1, path)
    path.chmod(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    bg.save(2, link)
    assert (bg.load(path, "cpu"), link.is_symlink(), path.stat().st_mode & 0o777) == (2, True, 0o600)


def test_what_cannot_be_saved_is_named(path):
    endless = []
    endless.append(endless)
    with pytest.raises(TypeError, match=r"ReLU at \['model'\].*state_dict"):
        bg.save({"model": bg.nn.ReLU()}, path)
    with pytest.raises(ValueError, match="32 deep"):
        bg.save(endless, path)
    with pytest.raises(bg.Error, match="not a regular file"):
        bg.save(1, path.parent)
    assert not list(path.parent.iterdir())
