"""A conversation as the text that a model was trained on, by the model's own Jinja template."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from baregpu.core.errors import Error
from baregpu.core.units import KIB, MIB
from baregpu.models import chat_worker
from baregpu.models.settings import Settings
from baregpu.models.source import ModelSource, read_text

MAX_TEMPLATE_LENGTH = 256 * KIB
MAX_TEXT_LENGTH = 16 * MIB
MAX_CPU_SECONDS = 5
MAX_MEMORY = 512 * MIB
NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, path: Path, template: str, named_tokens: Mapping[str, str]) -> None:
        if len(template) > MAX_TEMPLATE_LENGTH:
            raise Error(f"{path}: the chat template is longer than the limit of {MAX_TEMPLATE_LENGTH} characters")
        self._path, self._template, self._named_tokens = path, template, named_tokens

    def render(self, messages: Sequence[Message]) -> str:
        """The text up to where the assistant's answer starts."""
        variables = {"messages": list(map(dict, messages)), "add_generation_prompt": True, **self._named_tokens}
        request = {"template": self._template, "variables": variables | {"tools": None, "documents": None}}
        limits = {"seconds": MAX_CPU_SECONDS, "memory": MAX_MEMORY, "length": MAX_TEXT_LENGTH}
        worker = subprocess.run(
            [sys.executable, "-P", chat_worker.__file__],
            input=json.dumps(request | limits).encode(),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            check=False,
        )
        if worker.returncode == -signal.SIGKILL:
            cause = f"it computes for more than {MAX_CPU_SECONDS} s"
        elif worker.returncode:
            cause = f"its process ends with status {worker.returncode} ({worker.stderr[-200:]!r})"
        elif "text" in (reply := json.loads(worker.stdout)):
            return str(reply["text"])
        else:
            cause = reply["error"]
        raise Error(f"{self._path}: the chat template fails: {cause}")


def _named_tokens(settings: Settings) -> dict[str, str]:
    named = {}
    for name in NAMED_TOKENS:
        if token := settings.get(name, "", lambda value: isinstance(value, str | dict), "text"):
            named[name] = token if isinstance(token, str) else settings.section(name).text("content")
    return named


def read_template(source: ModelSource) -> ChatTemplate | None:
    path = source.find("tokenizer_config.json")
    settings = Settings.read(path) if path else Settings(Path(source.name), {})
    named = _named_tokens(settings)
    # As in transformers, the older file counts unless the newer one lists the added tokens.
    if "added_tokens_decoder" not in settings and (older := source.find("special_tokens_map.json", optional=True)):
        named |= _named_tokens(Settings.read(older))
    # The file comes first, as in transformers; but a model that has both need not be asked for it when offline.
    if file := source.find("chat_template.jinja", optional="chat_template" in settings):
        return ChatTemplate(file, read_text(file), named)
    template = settings.get("chat_template", "", lambda value: isinstance(value, str | list), "text or a list")
    if isinstance(template, list):
        choices = [Settings(settings.path, each) for each in settings.items("chat_template", dict)]
        template = next((each.text("template") for each in choices if each.text("name") == "default"), "")
    return ChatTemplate(settings.path, template, named) if template else None
