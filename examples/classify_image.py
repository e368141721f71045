"""Name what a photograph shows, with ResNet-18. Needs the `models` extra and Pillow.

python examples/classify_image.py photo.jpg
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import baregpu as bg
from baregpu.models import ResNet

NAMES_FROM = "microsoft/resnet-50"
"""timm's files do not name ImageNet's classes, but this model's config.json does."""

parser = argparse.ArgumentParser(description="Name what a photograph shows.")
parser.add_argument("image")
parser.add_argument("--model", default="timm/resnet18.a1_in1k")
parser.add_argument("--device")
options = parser.parse_args()

try:
    pixels = np.asarray(ImageOps.exif_transpose(Image.open(options.image)).convert("RGB"))
    model = ResNet.from_pretrained(options.model, device=options.device)
    names = json.loads(Path(hf_hub_download(NAMES_FROM, "config.json")).read_bytes())["id2label"]
except (OSError, ValueError, bg.Error) as error:
    sys.exit(str(error))

with bg.no_grad():
    logits = model(model.preprocess(pixels)[None])[0]
chances = bg.nn.functional.softmax(logits, dim=0).numpy()
for number in np.argsort(-chances)[:5]:
    print(f"{chances[number]:6.1%}  {names[str(number)] if len(chances) == len(names) else number}")
