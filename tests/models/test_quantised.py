"""Block formats against the gguf package's decoder."""

import gguf
import numpy as np
import pytest

import baregpu as bg
from baregpu.models import LanguageModel
from baregpu.models.gguf_model import GgufModel
from baregpu.models.quantised import BLOCK_FORMATS
from baregpu.models.source import ModelSource
from baregpu.tensor.program import Program
from tests.models import tiny, tiny_llama

ROWS, COLUMNS = 37, 512


def random_blocks(kind):
    """Any bytes make a block, if its float16 fields are finite. The package cannot encode the K formats."""
    random, layout = np.random.default_rng(3), BLOCK_FORMATS[kind].layout
    shape = gguf.quant_shape_to_byte_shape((ROWS, COLUMNS), gguf.GGMLQuantizationType[kind])
    data = random.integers(0, 256, shape, np.uint8)
    blocks = data.view(layout)
    for name in {"scale", "offset"} & set(layout.names):
        blocks[name] = random.uniform(-0.01, 0.01, blocks.shape)
    return data


def load(tmp_path, kind, device):
    data = random_blocks(kind)
    path = tiny.save_gguf(tmp_path / "m.gguf", "llama", {}, {"output.weight": data}, kind)
    weights = GgufModel(ModelSource(path), path.name).weights(2)
    matrix = weights.matrix("lm_head.weight", (ROWS, COLUMNS), bg.float32, device)
    assert sum(field.size * field.dtype.itemsize for field in matrix.fields.values()) <= 1.03 * data.nbytes
    return matrix, gguf.dequantize(data, gguf.GGMLQuantizationType[kind])


@pytest.fixture
def plans(monkeypatch):
    found, record = [], Program.record
    monkeypatch.setattr(Program, "record", lambda self, fixed: (found.append(self.plan), record(self, fixed)))
    return found


@pytest.mark.parametrize("kind", BLOCK_FORMATS)
def test_a_product_with_a_vector_is_one_kernel(engine, tmp_path, plans, kind):
    matrix, expected = load(tmp_path, kind, engine)
    x = np.random.default_rng(4).standard_normal((1, COLUMNS), np.float32)
    product = bg.jit(lambda x: matrix(x))(bg.asarray(x, device=engine))
    assert len(plans[-1].steps) == 1
    exact = x.astype(np.float64) @ expected.T
    np.testing.assert_allclose(product.numpy(), exact, atol=1e-5 * np.abs(exact).max())


@pytest.mark.parametrize("kind", BLOCK_FORMATS)
def test_rows_are_decoded_exactly(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("baregpu.models.weights.CHUNK_BYTES", 2000)
    matrix, expected = load(tmp_path, kind, "cpu")
    rows = np.arange(ROWS)[::-1]
    np.testing.assert_array_equal(matrix.rows(bg.asarray(rows, device="cpu")).numpy(), expected[rows])


def test_decoding_a_model_stores_no_matrix(engine, tmp_path, plans):
    settings = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 1}
    weights, kind = tiny_llama.make_weights(**settings), gguf.GGMLQuantizationType.Q5_0
    model = LanguageModel.from_pretrained(
        tiny_llama.write_gguf(tmp_path / "m.gguf", weights, kind.name, **settings), device=engine
    )
    rounded = {name: gguf.dequantize(gguf.quantize(w, kind), kind) if w.ndim == 2 else w for name, w in weights.items()}
    for tokens in ([5, 6, 7], [5, 6, 7, 8]):
        logits = model.logits(tokens)
        plan = plans[-1]
        np.testing.assert_allclose(logits.numpy(), tiny_llama.logits(tokens, rounded, **settings), atol=2e-4)
    assert len(plan.steps) > 10
    assert plan.arena_bytes < min(w.nbytes for w in weights.values() if w.ndim == 2)
