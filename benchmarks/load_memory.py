"""How far loading SmolLM2, tokenizer and all, grows a process at its peak. A mock's VRAM is the process's memory."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import baregpu as bg
from baregpu.core.dtypes import as_dtype
from baregpu.core.units import KIB, MIB
from baregpu.models import LanguageModel
from benchmarks import smollm
from benchmarks.report import MOCKS, Result, report

PARAMETERS = 134_515_008
BYTES_PER_WEIGHT = {"float32": 4, "bfloat16": 2, "Q8_0": 34 / 32}


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * KIB


def growth(model: str, device: str, dtype: str) -> int:
    bg.device(device)
    before = resident("VmRSS")
    LanguageModel.from_pretrained(model, device=device, dtype=as_dtype(dtype))
    return resident("VmHWM") - before


def measure(title: str, model: Path, device: str, dtype: str, held_as: str) -> Result:
    command = [sys.executable, "-m", "benchmarks.load_memory", str(model), device, dtype]
    grown = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    weights = PARAMETERS * BYTES_PER_WEIGHT[held_as]
    where = device if device == "cpu" else f"the mock {device}"
    detail = f"{grown / MIB:.0f} and {weights / MIB:.0f} MiB"
    return Result(f"growth / weights, {title} on {where}", detail, grown / weights, most=1.2)


if sys.argv[1:]:
    print(growth(*sys.argv[1:]))
    sys.exit()
with tempfile.TemporaryDirectory() as scratch:
    wide = smollm.write_float32(Path(scratch, "float32"))
    narrow = smollm.download("model.safetensors").parent
    cases = [
        ("float32 safetensors", wide, "float32", "float32"),
        ("float32 safetensors as bfloat16", wide, "bfloat16", "bfloat16"),
        ("bfloat16 safetensors", narrow, "bfloat16", "bfloat16"),
        ("bfloat16 safetensors as float32", narrow, "float32", "float32"),
        ("Q8_0 GGUF", smollm.write_gguf(Path(scratch, "model.gguf"), "Q8_0"), "float32", "Q8_0"),
    ]
    results = [measure(title, model, device, *types) for title, model, *types in cases for device in ("cpu", *MOCKS)]
report(*results)
