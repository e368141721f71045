import io
import re
import runpy
import sys

import pytest

from tests.machines import DEVICES, ROOT, run_command
from tests.models import tiny, tiny_llama


def test_chat_remembers_the_conversation(tmp_path, monkeypatch, capsys):
    def answer(text):
        tokens = tiny_llama.greedy(f"<|endoftext|>{text}[assistant]", 9)
        return tiny.make_tokenizer().decode(tokens[: 1 + next(n for n, t in enumerate(tokens) if t in ends)])

    ends = range(0, 256, 2)
    monkeypatch.setenv("BAREGPU_DEVICE", "cpu")
    monkeypatch.setattr(sys, "argv", ["chat.py", str(tiny_llama.write_model(tmp_path, eos_token_id=list(ends)))])
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\ntwo\n"))
    runpy.run_path(str(ROOT / "examples/chat.py"))
    first = answer("[user]one\n")
    second = answer(f"[user]one\n[assistant]{first.strip()}\n[user]two\n")
    assert capsys.readouterr().out == f"{first}\n{second}\n"


@pytest.mark.parametrize("device", ["amd:0", "amd:3", "nv:0"], ids=DEVICES.get)
def test_driving_a_queue(device):
    result = run_command([ROOT / "examples/drive_a_queue.py", device, DEVICES[device].removesuffix(":pci")])
    assert result.returncode == 0, result.stderr
    assert "4096 of 4096 values are right" in result.stdout
    assert float(re.search(r"took (\S+) us", result.stdout)[1]) > 0
