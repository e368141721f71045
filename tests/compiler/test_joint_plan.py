"""What a plan for several devices runs, where, and in which order."""

import itertools

import numpy as np
import pytest

from baregpu.compiler.graph import build
from baregpu.compiler.graph.joint import make_joint_plan
from baregpu.compiler.graph.node import Kind
from baregpu.core.errors import CompileError
from tests.tensor.joint_graphs import add, all_reduce, leaf, receive


def plan_of(count, leaves, outputs, donated=(), targets=None, reaches=lambda ours, other: True):
    return make_joint_plan(count, reaches, leaves, outputs, donated, targets or {})


def sent_by(joint, device):
    return sum(task.writes.nbytes for task in joint.tasks if task.transfer and task.device == device)


def test_an_all_reduce_is_one_equal_kernel_on_each_device_and_moves_each_byte_once():
    parts = [leaf(6 * 64) for _ in range(6)]
    sums = [build.reshape(total, (6, 64)) for total in all_reduce(parts)]
    joint = plan_of(6, list(enumerate(parts)), list(enumerate(sums)))
    local = [task for task in joint.tasks if not task.transfer]
    assert sorted(task.device for task in local) == list(range(6))
    assert len({task.step.kernel for task in local}) == 1
    assert [sent_by(joint, device) for device in range(6)] == [2 * 5 * 256] * 6
    assert [arena.nbytes for arena in joint.arenas] == [5 * 256] * 6
    assert not any(each.nbytes for each in joint.staging)


def test_a_value_is_staged_once_for_all_its_receivers():
    x = leaf(100)
    joint = plan_of(4, [(0, x)], [(n, receive(x, 0)) for n in (1, 2, 3)], reaches=lambda *_: False)
    assert [sent_by(joint, device) for device in range(4)] == [400] * 4


def test_a_receiver_fetches_what_its_sender_cannot_deliver():
    x = leaf(100)
    joint = plan_of(2, [(0, x)], [(1, receive(x, 0))], reaches=lambda ours, other: ours == 1)
    assert [(task.device, task.transfer) for task in joint.tasks] == [(1, True)]


def test_what_others_wait_for_goes_first_and_what_waits_goes_last():
    x, y = leaf(8), leaf(8)
    waiting, alone, awaited = add(x, receive(y, 1)), add(x, 1), add(x, 2)
    joint = plan_of(2, [(0, x), (1, y)], [(0, waiting), (0, alone), (1, receive(awaited, 0))])
    sent = next(task.reads[0] for task in joint.tasks if task.transfer and task.device == 0)
    kernels = [task for task in joint.tasks if not task.transfer]
    assert [task.writes.memory for task in kernels][1:] == joint.plan.outputs[1::-1]
    assert kernels[0].writes == sent


def test_a_small_slice_of_a_computed_value_is_computed_alone():
    x = leaf(1 << 20)
    joint = plan_of(2, [(0, x)], [(1, receive(build.narrow(add(x, 1), 0, 64, 64), 0))])
    assert joint.arenas[0].nbytes == 256


def test_exactly_the_unbroken_slices_are_sent_from_where_they_lie():
    x, offsets = leaf(3, 1, 4), 4 * np.arange(12).reshape(3, 1, 4)
    rows, columns = (
        [(0, 1, 3), (1, 1, 2), (2, -1, 1), (0, 2, 2), (2, -1, 2)],
        [(0, 1, 4), (1, 1, 2), (3, 2, 1), (0, 2, 2)],
    )
    for (row, down, height), (column, across, width) in itertools.product(rows, columns):
        part = build.slice_of(x, ((row, down), (0, 1), (column, across)), (height, 1, width))
        wanted = offsets[row::down][:height, :, column::across][..., :width].ravel()
        *kernels, transfer = plan_of(2, [(0, x)], [(1, receive(part, 0))]).tasks
        if (np.diff(wanted) == 4).all():
            assert not kernels and transfer.reads == ((0, wanted[0], 4 * len(wanted)),)
        else:
            assert [task.step.kernel.op for task in kernels] == [Kind.SLICE]


def test_state_is_updated_in_place():
    cache, weights, row = leaf(16, 64), leaf(64), leaf(64)
    arrived = receive(row, 1)
    outputs = [(0, build.update(cache, ((3, 1), (0, 1)), build.reshape(arrived, (1, 64)))), (0, add(weights, arrived))]
    joint = plan_of(2, [(0, cache), (0, weights), (1, row)], outputs, [(0, cache), (0, weights)], {0: 0, 1: 1})
    assert joint.plan.outputs == [0, 1]
    assert [task.step.kernel.op is Kind.UPDATE for task in joint.tasks if not task.transfer] == [True, False]


def test_memory_is_reused_along_a_chain():
    def arena_bytes(repeats):
        parts = sums = [leaf(4 * 64) for _ in range(4)]
        for _ in range(repeats):
            sums = all_reduce(sums)
        return plan_of(4, list(enumerate(parts)), list(enumerate(sums))).arenas[0].nbytes

    assert arena_bytes(20) == arena_bytes(5)


def test_misplaced_nodes_are_refused():
    x = leaf(8)
    with pytest.raises(CompileError, match="none of its leaves"):
        plan_of(2, [(0, x)], [(1, add(x, 1))])
    with pytest.raises(CompileError, match="device 2 of 2"):
        plan_of(2, [(0, x)], [(1, receive(x, 2))])
    with pytest.raises(CompileError, match="another device"):
        plan_of(2, [(0, x)], [(1, receive(x, 0))], targets={0: 0})
