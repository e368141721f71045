"""A conversation as the text that a model was trained on, by the model's own Jinja template."""

import json
import time
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, NoReturn

import jinja2.ext
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baregpu.core.errors import Error
from baregpu.core.units import KIB, MIB
from baregpu.models.settings import Settings
from baregpu.models.source import ModelSource, one_line, read_text

MAX_TEMPLATE_LENGTH = 256 * KIB
MAX_TEXT_LENGTH = 16 * MIB
MAX_CALLS = 200_000
MAX_INTEGER_BITS = 1024
NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")

Message = Mapping[str, Any]


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """With the options and functions that transformers gives a template."""

    intercepted_binops = frozenset(["*", "**"])

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
        self.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        self.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
        self.calls = 0

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        if self.calls > MAX_CALLS:
            _refuse(f"it makes more than {MAX_CALLS} calls")
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for value, times in ((left, right), (right, left)):
            if isinstance(value, Sized) and isinstance(times, int) and len(value) * times > MAX_TEXT_LENGTH:
                _refuse(f"it repeats a value to more than {MAX_TEXT_LENGTH} items")
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_INTEGER_BITS:
                _refuse(f"it makes an integer of more than {MAX_INTEGER_BITS} bits")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    def __init__(self, path: Path, template: str, named_tokens: Mapping[str, str]) -> None:
        if len(template) > MAX_TEMPLATE_LENGTH:
            raise Error(f"{path}: the chat template is longer than the limit of {MAX_TEMPLATE_LENGTH} characters")
        self._path, self._template, self._named_tokens = path, template, named_tokens

    def render(self, messages: Sequence[Message]) -> str:
        """The text up to where the assistant's answer starts."""
        parts, length = [], 0
        try:
            template = _Sandbox().from_string(self._template, globals=dict(self._named_tokens))
            for part in template.generate(messages=messages, add_generation_prompt=True, tools=None, documents=None):
                parts.append(part)
                if (length := length + max(len(part), 1)) > MAX_TEXT_LENGTH:
                    _refuse(f"it makes more than {MAX_TEXT_LENGTH} characters")
            if not "".join(parts).strip():
                _refuse("it makes no text")
        except Exception as error:  # a template is a program, and can raise anything
            raise Error(f"{self._path}: the chat template fails: {one_line(error)[:200]}") from None
        return "".join(parts)


def read_template(source: ModelSource) -> ChatTemplate | None:
    path = source.find("tokenizer_config.json")
    settings = Settings.read(path) if path else Settings(Path(source.name), {})
    named = {}
    for name in NAMED_TOKENS:
        if token := settings.get(name, "", lambda value: isinstance(value, str | dict), "text"):
            named[name] = token if isinstance(token, str) else settings.section(name).text("content")
    # The file comes first, as in transformers; but a model that has both need not be asked for it when offline.
    if file := source.find("chat_template.jinja", optional="chat_template" in settings):
        return ChatTemplate(file, read_text(file), named)
    template = settings.get("chat_template", "", lambda value: isinstance(value, str | list), "text or a list")
    if isinstance(template, list):
        choices = [Settings(settings.path, each) for each in settings.items("chat_template", dict)]
        template = next((each.text("template") for each in choices if each.text("name") == "default"), "")
    return ChatTemplate(settings.path, template, named) if template else None
