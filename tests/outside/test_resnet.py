"""transformers' ResNet on PyTorch, with timm's weights, is the reference for logits; Pillow is for preprocessing."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_sample_image

from baregpu.models import ResNet
from tests.machines import ENGINES
from tests.nn.reference import RECORDED_LOGITS, RECORDED_STEP, synthetic_image

SHAPES = {
    "timm/resnet18.a1_in1k": {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]},
    "timm/resnet50.a1_in1k": {},
}


def their_key(key):
    key = re.sub(r"^conv1", "resnet.embedder.embedder.convolution", key)
    key = re.sub(r"^bn1", "resnet.embedder.embedder.normalization", key)
    key = re.sub(r"^layer(\d)", lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers", key)
    key = re.sub(r"conv(\d)", lambda found: f"layer.{int(found[1]) - 1}.convolution", key)
    key = re.sub(r"bn(\d)", lambda found: f"layer.{int(found[1]) - 1}.normalization", key)
    key = key.replace("downsample.0", "shortcut.convolution").replace("downsample.1", "shortcut.normalization")
    return key.replace("fc.", "classifier.1.")


def reference(name):
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **SHAPES[name]))
    weights = load_file(hf_hub_download(name, "model.safetensors"))
    model.load_state_dict({their_key(key): value for key, value in weights.items()})
    return lambda x: model.eval()(torch.from_numpy(x)).logits.detach().numpy(), set(weights)


@pytest.mark.parametrize("name", SHAPES)
def test_logits(name):
    logits, keys = reference(name)
    recorded = json.loads(RECORDED_LOGITS.read_text())[name]
    np.testing.assert_allclose(recorded, logits(synthetic_image())[0, ::RECORDED_STEP], rtol=0, atol=1e-4)
    for device in ENGINES if "resnet18" in name else ["cpu"]:
        model = ResNet.from_pretrained(name, device=device)
        assert set(model.state_dict()) == keys
        x = model.preprocess(load_sample_image("china.jpg"))[None]
        np.testing.assert_allclose(model(x).numpy(), logits(x.numpy()), rtol=0, atol=1e-3)


@pytest.mark.parametrize("upright", [False, True])
def test_preprocessing_is_pillows_but_for_its_rounding_to_bytes(upright):
    pixels = load_sample_image("china.jpg")
    size, box = (352, 235), (64, 6, 288, 230)
    if upright:
        pixels, size, box = pixels.transpose(1, 0, 2), (235, 352), (6, 64, 230, 288)
    expected = np.asarray(Image.fromarray(pixels).resize(size, Image.BICUBIC).crop(box))
    x = ResNet.from_pretrained("timm/resnet18.a1_in1k", device="cpu").preprocess(pixels).numpy()
    errors = abs((x.transpose(1, 2, 0) * [0.229, 0.224, 0.225] + [0.485, 0.456, 0.406]) * 255 - expected)
    assert errors.mean() < 0.4 and np.quantile(errors, 0.999) < 1.5
