"""Counts and lines of tensors' kernels, and the profile's own surface."""

import os

import numpy as np
import pytest

import baregpu as bg
from baregpu import machine
from baregpu.cli.main import main
from baregpu.core import lines
from baregpu.hcq import watch
from tests.machines import run_python
from tests.profiler.traces import Trace
from tests.tensor import joint_graphs


def ones(*shape, device="cpu"):
    return bg.asarray(np.ones(shape, np.float32), device=device)


def work_of(kernel):
    return kernel.args["flops"], kernel.args["bytes_read"], kernel.args["bytes_written"]


def sources(trace):
    return [each.args["source"] for each in trace.of("kernel")]


@pytest.mark.parametrize(
    ("function", "flops", "read", "written"),
    [
        (lambda x, w: x + x, 48, 48, 48),
        (lambda x, w: x @ w, 2 * 6 * 8 * 5, 48 + 40, 30),
        (lambda x, w: x @ w + w[0], 2 * 6 * 8 * 5 + 30, 48 + 40, 30),
        (lambda x, w: bg.sum(x * x, axis=1), 48 + 48, 48, 6),
        (lambda x, w: x + x[0], 48, 48, 48),
        (lambda x, w: (x * x)[2] + w[:, 1], 8 + 8, 8 + 8, 8),
        (lambda x, w: bg.astype(x, bg.int32) + 1, 0, 48, 48),
        (lambda x, w: bg.take(x, bg.asarray([3, 1], dtype=bg.int32, device="cpu"), axis=0), 0, 16 + 2, 16),
    ],
)
def test_a_kernel_counts_what_it_needs(function, flops, read, written, profiled):
    x, w = ones(6, 8), ones(8, 5)
    with profiled:
        bg.eval(function(x, w))
    (kernel,) = profiled.trace.of("kernel")
    assert work_of(kernel) == (flops, 4 * read, 4 * written)
    assert kernel.args["bytes"] == 4 * (read + written)


def test_each_replay_in_flight_is_counted_by_its_own_symbols(engine, profiled):
    cache, query = ones(100, 8, device=engine), ones(8, 1, device=engine)

    @bg.jit
    def step(row, length):
        cache[length] = row
        return cache[:length] @ query

    row, lengths = ones(8, device=engine), [3, 99, 17, 50, 1]
    step(row, bg.symbol(5, max=99))
    with profiled:
        results = [step(row, bg.symbol(length, max=99)) for length in lengths]
    assert [result.numpy().sum() for result in results] == [8 * length for length in lengths]
    kernels = profiled.trace.of("kernel")
    assert [work_of(each) for each in kernels[::2]] == [(0, 32, 32)] * len(lengths)
    assert [work_of(each) for each in kernels[1::2]] == [(16 * n, 32 * n + 32, 4 * n) for n in lengths]


@pytest.mark.parametrize("recorded_before", [False, True])
def test_a_jitted_kernel_has_the_line_of_its_operation(recorded_before, profiled):
    layer, x = bg.nn.Linear(8, 8, device="cpu"), ones(4, 8)
    bg.eval(*layer.parameters())

    @bg.jit
    def model(x):
        hidden = layer(x)
        hidden = bg.tanh(hidden)
        return bg.max(hidden, axis=0)

    if recorded_before:
        model(x)
    with profiled:
        model(x)
    assert sources(profiled.trace) == ["hidden = layer(x)", "return bg.max(hidden, axis=0)"]
    assert profiled.trace.of("kernel")[0].args["line"].startswith(f"{__file__}:")
    assert profiled.trace.of("submit")[-1].args["source"] == "model(x)"


def test_eager_graphs_that_share_a_program_keep_their_own_lines(profiled):
    x = ones(4, 4)
    bg.eval(bg.sum(x @ x, axis=0) * 2)
    with profiled:
        first = x @ x
        first = bg.sum(first, axis=0) * 2
        bg.eval(first)
        del first
        for factor in (3, 4):
            second = x @ x
            second = bg.sum(second, axis=0) * factor
            bg.eval(second)
    assert sources(profiled.trace) == [
        *["first = x @ x", "first = bg.sum(first, axis=0) * 2"],
        *["second = x @ x", "second = bg.sum(second, axis=0) * factor"] * 2,
    ]


def test_work_that_could_not_start_leaves_its_lines_to_no_other(profiled):
    @bg.jit
    def double(x):
        return x + x

    x = ones(4, 4)
    double(x)
    with profiled:
        with pytest.raises(bg.OutOfMemory):
            bg.eval(bg.broadcast_to(x[0, 0], (1 << 22, 1 << 22)) + 1)
        double(x)
    assert sources(profiled.trace) == ["return x + x"]


def test_a_lazy_tensor_from_before_has_the_line_that_evaluates_it(profiled):
    x = ones(4, 4)
    earlier = x + x
    with profiled:
        earlier.numpy()
    assert sources(profiled.trace) == ["earlier.numpy()"]


@pytest.mark.parametrize(
    ("spec", "names", "copies"),
    [
        ("gfx1100*2", ("amd:0", "amd:1"), {"copy amd:0 to amd:1"}),
        ("gfx942,sm_89", ("amd:0", "nv:0"), {"copy amd:0 to host", "copy host to nv:0"}),
    ],
)
def test_a_program_on_two_cards_has_its_counts_lines_and_transfers(spec, names, copies, profiled):
    with machine.mocked(spec, ""):
        devices, x = [bg.device(name) for name in names], joint_graphs.leaf(64)
        with lines.noting_lines():
            doubled = joint_graphs.add(x, x)
            received = joint_graphs.receive(doubled, 0)
            result = joint_graphs.add(received, received)
        program = joint_graphs.recorded(devices, [(0, x)], [(1, result)])
        inputs = [joint_graphs.upload(devices[0], np.arange(64))]
        with profiled:
            runs = [program.run(inputs)[0] for _ in range(4)]
        assert joint_graphs.outputs_of(program, [], runs[-1])[0].tolist() == list(range(0, 256, 4))
    for name in names:
        kernels = profiled.trace.of("kernel", name)
        assert [work_of(each) for each in kernels] == [(0, 256, 256)] * 4
        assert "joint_graphs.py" in kernels[0].args["line"]
    assert {each.name for each in profiled.trace.of("copy")} == copies


def test_a_sharded_step_shows_each_card_its_share(profiled):
    @bg.jit
    def step(x, w):
        product = x @ w
        return bg.tanh(product)

    with machine.mocked("gfx1100*2", ""):
        cards = ["amd:0", "amd:1"]
        x, w = ones(6, 8).shard(cards, axis=1), ones(8, 5).shard(cards, axis=0)
        bg.eval(step(x, w))
        with profiled:
            step(x, w)
    for card in cards:
        (product,) = [each for each in profiled.trace.of("kernel", card) if "matmul" in each.name]
        assert (product.args["flops"], product.args["source"]) == (2 * 6 * 4 * 5, "product = x @ w")


def test_the_table_ranks_kernels_and_goes_to_stderr(tmp_path, capsys):
    large, small = ones(256, 256), ones(6, 8)
    with bg.profile(str(tmp_path / "trace.json")) as profile:
        with pytest.raises(bg.Error, match="after its `with` block"):
            profile.table()
        for _ in range(3):
            bg.eval(large @ large)
        bg.eval(small + small)
    assert tuple(capsys.readouterr()) == ("", profile.table() + "\n")
    _, first, second = (row.split() for row in profile.table().splitlines())
    time = sum(each.end - each.start for each in Trace(tmp_path / "trace.json").of("kernel")[:3])
    assert first[:4] == ["matmul_256x256x256", "cpu", "3", f"{time / 1e6:.3f}"]
    assert (first[6], second[0]) == (f"{3 * 2 * 256**3 / time:.2f}", "add_48")


def test_an_exception_leaves_a_trace_and_no_hook(profiled):
    def fail():
        bg.eval(ones(6, 8) + ones(6, 8))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), profiled:
        fail()
    assert len(profiled.trace.of("kernel")) == 1
    assert (watch.current, lines.wanted) == (None, [])


def test_an_unwritable_path_fails_at_the_start_and_profiles_do_not_nest(profiled, tmp_path):
    with pytest.raises(FileNotFoundError), bg.profile(tmp_path / "missing" / "trace.json"):
        pytest.fail("the block ran")
    with pytest.raises(TypeError):
        bg.profile(1)
    profiled.path.write_text("an earlier trace " * 1000)
    with profiled:
        with pytest.raises(bg.Error, match="cannot nest"), bg.profile(tmp_path / "inner.json"):
            pytest.fail("the block ran")
        assert profiled.path.read_text().startswith("an earlier trace")
    assert os.listdir(tmp_path) == ["trace.json"]
    assert profiled.table == "No kernel or copy ran."


def test_a_forked_child_leaves_the_trace_alone(profiled):
    source = f"""
        import os, sys, baregpu as bg
        with bg.profile({str(profiled.path)!r}):
            device = bg.device("cpu")
            device.submit(device.commands().fill(device.alloc(64), 0)).wait()
            if (child := os.fork()) == 0:
                sys.exit()
            os.waitpid(child, 0)
            assert os.path.getsize({str(profiled.path)!r}) == 0
        """
    run_python(source)
    assert len(Trace(profiled.path).of("fill")) == 1


def test_the_command_line_profiles(tmp_path, capsys):
    with machine.mocked("gfx1100", ""):
        assert main(["selftest", "--json", "--profile", str(tmp_path / "trace.json")]) == 0
    out, err = capsys.readouterr()
    assert (out.count("\n"), "matmul_96x96x96" in err, "MOCK" in err) == (1, True, True)
    assert {"compute", "copy", "transfer"} <= {each.track for each in Trace(tmp_path / "trace.json").slices}
    assert main(["bench", "launch", "--profile", str(tmp_path)]) == 1
    assert "Is a directory" in capsys.readouterr().err
