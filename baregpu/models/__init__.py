"""Pretrained models. They need the `models` extra, which is imported when one of them is first named."""

import importlib
from typing import TYPE_CHECKING, Any

from baregpu.core.errors import Error

if TYPE_CHECKING:
    from baregpu.models.language import LanguageModel
    from baregpu.models.resnet import ResNet

__all__ = ["LanguageModel", "ResNet"]

_HOMES = {"LanguageModel": "language", "ResNet": "resnet"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    except ModuleNotFoundError as missing:
        raise Error(
            f"{name} needs the package {missing.name}; install baregpu with its `models` extra: pip install '.[models]'"
        ) from None


def __dir__() -> list[str]:
    return list(__all__)
