"""What a language model's small files say, whichever format it comes in."""

import functools
from collections.abc import Callable, Sequence

from baregpu.core.errors import Error
from baregpu.models.chat import ChatTemplate, Message, read_template
from baregpu.models.decoder import Config
from baregpu.models.gguf_model import GgufModel
from baregpu.models.gguf_tokenizer import gguf_tokenizer
from baregpu.models.gpt2 import GPT2Config
from baregpu.models.llama import CONTEXTS, LlamaConfig
from baregpu.models.settings import Settings
from baregpu.models.source import ModelSource
from baregpu.models.tokenizer import Tokenizer, read_tokenizer
from baregpu.models.weights import Weights

ARCHITECTURES: dict[str, Callable[[Settings], Config]] = {
    "gpt2": GPT2Config.read,
    **dict.fromkeys(CONTEXTS, LlamaConfig.read),
}


class ModelFiles:
    """Leaves the weights alone until they are asked for, so that a bad prompt is refused before they are fetched."""

    tokenizer: Tokenizer
    weights: Callable[[], Weights]
    _read_template: Callable[[], ChatTemplate | None]

    def __init__(self, source: ModelSource) -> None:
        self.name = source.name
        if source.gguf is None:
            self._read_folder(source)
        else:
            self._read_gguf(GgufModel(source, source.gguf))

    def _read_folder(self, source: ModelSource) -> None:
        settings = Settings.read(source.require("config.json"))
        self.config = _read_config(settings)
        self.tokenizer = read_tokenizer(source, settings.text("model_type"))
        generation = source.find("generation_config.json", optional=True)
        self.end_tokens = self.config.end_tokens
        if generation is not None:
            self.end_tokens = Settings.read(generation).tokens("eos_token_id") or self.end_tokens
        self.weights = functools.partial(Weights, source)
        self._read_template = functools.partial(read_template, source)

    def _read_gguf(self, model: GgufModel) -> None:
        self.config = _read_config(model.settings())
        self.tokenizer = tokenizer = gguf_tokenizer(model.metadata)
        self.end_tokens = tokenizer.end_tokens
        path, template = model.metadata.path, model.metadata.text("tokenizer.chat_template", "")
        weights = model.weights(self.config.head_size)
        self.weights = lambda: weights
        self._read_template = lambda: ChatTemplate(path, template, tokenizer.named_pieces) if template else None

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if (template := self._read_template()) is None:
            raise Error(
                f"the model {self.name!r} has no chat template; give it plain text, "
                "or chat with an instruction-tuned model such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        return template

    @property
    def context_note(self) -> str:
        """To follow a message about the context's length."""
        return " (a text longer than its sliding_window is not supported)" if self.config.sliding else ""

    def encode(self, prompt: str | Sequence[Message]) -> list[int]:
        """A text, or a conversation that the assistant is to answer."""
        text = prompt if isinstance(prompt, str) else self._template.render(prompt)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise Error("the prompt is not valid UTF-8") from None
        # A template writes the start token itself.
        tokens = self.tokenizer.encode(text, framed=isinstance(prompt, str)) or list(self.config.start_tokens[:1])
        if not tokens:
            raise Error("the prompt is empty, and this model has no token to start from; give it some text")
        if not all(0 <= token < self.config.vocabulary for token in tokens):
            raise Error(
                f"the tokenizer of {self.name!r} gives tokens beyond its vocab_size of {self.config.vocabulary}"
            )
        return tokens

    def check_length(self, tokens: Sequence[int]) -> None:
        if len(tokens) > self.config.context:
            raise Error(
                f"the prompt has {len(tokens)} tokens, but the model's context holds {self.config.context}"
                f"{self.context_note}; shorten it"
            )


def _read_config(settings: Settings) -> Config:
    name = settings.text("model_type")
    if name not in ARCHITECTURES:
        raise settings.error(f"the architecture {name!r:.80} is not supported, only {', '.join(ARCHITECTURES)}")
    if "quantization_config" in settings:
        raise settings.error("quantization_config is not supported; use the model's plain weights, or a GGUF file")
    return ARCHITECTURES[name](settings)
