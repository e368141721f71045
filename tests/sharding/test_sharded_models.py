"""What the usual ways of splitting a model cost, and that they give the results of one device."""

import copy

import numpy as np
import pytest

import baregpu as bg
from baregpu import nn
from baregpu.nn import functional

pytestmark = [pytest.mark.mockgpu("gfx1100*2"), pytest.mark.usefixtures("mockgpu")]

PAIR = ["amd:0", "amd:1"]
WIDTH, HEADS, HEAD, VOCABULARY = 6, 3, 4, 10


def randomised(model):
    rng = np.random.default_rng(0)
    model.load_state_dict({name: rng.uniform(-0.5, 0.5, each.shape) for name, each in model.named_parameters()}, False)
    return model


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.query, self.key, self.up = (nn.Linear(WIDTH, HEADS * HEAD) for _ in range(3))
        self.mix, self.down = (nn.Linear(HEADS * HEAD, WIDTH) for _ in range(2))
        self.register_buffer("cache", bg.zeros((HEADS, 5, HEAD)))

    def forward(self, token, position):
        x = self.embedding(token)
        query, key = (bg.moveaxis(bg.reshape(part(x), (1, HEADS, HEAD)), 1, 0) for part in (self.query, self.key))
        self.cache[:, position : position + 1] = key
        seen = self.cache[:, : position + 1]
        mixed = functional.scaled_dot_product_attention(query, seen, seen)
        x = x + self.mix(bg.reshape(bg.moveaxis(mixed, 0, 1), (1, -1)))
        x = x + self.down(functional.relu(self.up(x)))
        return x @ self.embedding.weight.T


def test_tensor_parallel_costs_one_all_reduce_for_each_block(received):
    single, heads = randomised(Decoder()), (2 * HEAD, HEAD)
    axes = {"embedding.*": 0, "query.*": (0, heads), "key.*": (0, heads), "mix.weight": (1, heads)}
    model = copy.deepcopy(single).shard(PAIR, axes | {"up.*": 0, "down.weight": 1, "cache": (0, (2, 1))})
    received.clear()
    steps = [bg.no_grad(bg.jit(each)) for each in (single, model)]
    for position, token in enumerate([7, 0, 3]):
        expected, found = (
            step(bg.asarray([token], device=each.cache.device), bg.symbol(position, max=4))
            for step, each in zip(steps, (single, model), strict=True)
        )
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5)
    assert received == [(1, WIDTH)] * 2 * 3  # the embedding, the attention and the feed-forward block
    assert (found.sharding.axis, model.cache.sharding[1:]) == (1, (0, (2, 1)))


def test_data_parallel_costs_one_all_reduce_for_each_gradient(received):
    def train(model, place):
        optimizer = bg.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        @bg.jit
        def step(images, labels):
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            return loss

        rng = np.random.default_rng(1)
        batch = [place(bg.asarray(each)) for each in (rng.random((4, 1, 2, 2), "float32"), rng.integers(0, 3, 4))]
        received.clear()
        losses = []
        for rate in (0.1, 0.2, 0.05):
            optimizer.param_groups[0]["lr"] = rate
            losses.append(step(*batch).item())
        return losses

    single = randomised(nn.Sequential(nn.Conv2d(1, 3, 2), nn.Flatten()))
    model = copy.deepcopy(single).to(PAIR)
    expected = train(single, lambda x: x)
    np.testing.assert_allclose(train(model, lambda x: x.shard(PAIR)), expected, rtol=1e-5)
    sizes = sorted(int(np.prod(shape)) for shape in received if shape)  # the loss and its count are scalars
    assert sizes == sorted(2 * [each.size for each in model.parameters()])
    for each in model.parameters():
        assert len({part.numpy().tobytes() for part in each.shards()}) == 1


def test_optimizers_and_checkpoints_keep_the_layout(interpreted, tmp_path):
    def start():
        model = randomised(nn.Linear(3, 4, bias=False)).shard(PAIR, {"weight": (1, (2, 1))})
        return model, bg.optim.Adam(model.parameters())

    def step(model, optimizer):
        optimizer.zero_grad()
        bg.sum(model.weight * model.weight).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    first, second = start(), start()
    step(*first)
    bg.save([each.state_dict() for each in first], tmp_path / "run")
    for each, state in zip(second, bg.load(tmp_path / "run", "cpu"), strict=True):
        each.load_state_dict(state)
    for model, optimizer in (first, second):
        step(model, optimizer)
        tensors = [model.weight, model.weight.grad, optimizer.state[model.weight]["exp_avg"]]
        assert {each.sharding[1:] for each in tensors} == {(1, (2, 1))}
    np.testing.assert_array_equal(second[0].weight.numpy(), first[0].weight.numpy())


def test_a_misfit_leaves_a_module_where_it_was():
    model = nn.Linear(3, 4)
    with pytest.raises(IndexError, match="cannot shard 'bias'"):
        model.shard(PAIR, {"*": 1})
    with pytest.raises(ValueError, match="a name like 'wieght'"):
        model.shard(PAIR, {"bias": 0, "wieght": 0})
    with pytest.raises(TypeError, match="must map patterns to axes"):
        model.shard(PAIR, 0)
    with pytest.raises(TypeError, match="cannot shard 'weight'"):
        model.shard(PAIR, {"weight": (0,)})
    assert {each.device.name for each in model.parameters()} == {"amd:0"}
