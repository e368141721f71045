import json
from pathlib import Path

import pytest
import sklearn.datasets
from huggingface_hub import hf_hub_download

import baregpu as bg
from baregpu.models import ResNet
from tests.machines import ROOT, run_command
from tests.nn.reference import RECORDED_LOGITS, RECORDED_STEP, synthetic_image

RESNET_18, RESNET_50 = "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"


def check_logits(name, device, dtype=bg.float32, tolerance=1e-3):
    model = ResNet.from_pretrained(name, device=device, dtype=dtype)
    logits = bg.jit(model)(bg.asarray(synthetic_image(), dtype=dtype, device=device))
    recorded = json.loads(RECORDED_LOGITS.read_text())[name]
    assert logits.dtype is dtype
    assert logits.numpy()[0, ::RECORDED_STEP].tolist() == pytest.approx(recorded, abs=tolerance)


def test_resnet_18(engine):
    check_logits(RESNET_18, engine)


def test_resnet_50():
    check_logits(RESNET_50, "cpu")


def test_half_precision():
    check_logits(RESNET_18, "cpu", bg.float16, tolerance=0.05)


def test_the_example_names_a_photograph():
    photograph = Path(sklearn.datasets.__file__).parent / "images/china.jpg"
    result = run_command([ROOT / "examples/classify_image.py", photograph, "--device=cpu"])
    assert result.returncode == 0, result.stderr
    assert "bell cote" in result.stdout.splitlines()[0]  # PyTorch's answer too, for this pavilion


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"architecture": "vit_base"}, "'vit_base' is not supported"),
        ({"architecture": "resnet34"}, "lack 'layer1.2.conv1.weight'"),
        ({"num_classes": 10}, "'fc.bias' has shape"),
        ({"model_args": {"stem_type": "deep"}}, "model_args"),
        ({"pretrained_cfg": {"std": [0, 0, 0]}}, "std must be"),
        ({"pretrained_cfg": {"crop_mode": "squash"}}, "crop_mode"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, settings, text):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18"} | settings))
    (tmp_path / "model.safetensors").symlink_to(hf_hub_download(RESNET_18, "model.safetensors"))
    with pytest.raises(bg.Error, match=text):
        ResNet.from_pretrained(tmp_path, device="cpu")


def test_preprocess_refuses_what_is_no_image():
    model = ResNet([1], device="cpu")
    with pytest.raises(TypeError, match="uint8"):
        model.preprocess(bg.zeros((8, 8, 3)))
    for shape in ((8, 8), (3, 8, 8), (0, 8, 3), (1, 500, 3)):
        with pytest.raises(ValueError, match="an image has shape"):
            model.preprocess(bg.zeros(shape, dtype=bg.uint8))
