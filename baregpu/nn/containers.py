"""Modules that hold other modules."""

from __future__ import annotations

import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from baregpu.nn.module import Module


class _Series(Module):
    """What `Sequential` and `ModuleList` share."""

    def __len__(self) -> int:
        return len(self._submodules())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._submodules().values())

    def _name(self, index: int) -> str:
        names = list(self._submodules())
        if not -len(names) <= operator.index(index) < len(names):
            raise IndexError(f"index {index} is out of range for {len(names)} modules")
        return names[index]

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._name(index), module)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumber(modules)

    def _renumber(self, modules: list[Module]) -> None:
        for name in self._submodules():
            delattr(self, name)
        self.extend(modules)

    def append(self, module: Module) -> Self:
        return self.extend([module])

    def extend(self, modules: Iterable[Module]) -> Self:
        number = len(self)
        for module in _checked(modules):
            while hasattr(self, str(number)):  # a slice of a Sequential keeps its names
                number += 1
            self.add_module(str(number), module)
        return self

    __iadd__ = extend

    def insert(self, index: int, module: Module) -> Self:
        modules = list(self)
        modules.insert(index, module)
        self._renumber(_checked(modules))
        return self

    def pop(self, key: int) -> Module:
        module = self._submodules()[self._name(key)]
        del self[key]
        return module


def _checked(modules: Iterable[Module]) -> list[Module]:
    modules = list(modules)
    for module in modules:
        if not isinstance(module, Module):
            raise TypeError(f"expected a Module, not {type(module).__name__}")
    return modules


class Sequential(_Series):
    def __init__(self, *args: Any) -> None:
        """Modules, or one mapping from names to modules."""
        super().__init__()
        if len(args) == 1 and isinstance(args[0], Mapping):
            for name, module in args[0].items():
                self.add_module(name, module)
        else:
            self.extend(args)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self._submodules().items())[index]))
        return getattr(self, self._name(index))

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_Series):
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList(list(self)[index]) if isinstance(index, slice) else getattr(self, self._name(index))


class ModuleDict(Module):
    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        super().__init__()
        self.update(() if modules is None else modules)

    def __getitem__(self, key: str) -> Any:
        return self._submodules()[key]

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, module)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __len__(self) -> int:
        return len(self._submodules())

    def __iter__(self) -> Iterator[str]:
        return iter(self._submodules())

    def __contains__(self, key: str) -> bool:
        return key in self._submodules()

    def keys(self) -> KeysView[str]:
        return self._submodules().keys()

    def values(self) -> ValuesView[Module]:
        return self._submodules().values()

    def items(self) -> ItemsView[str, Module]:
        return self._submodules().items()

    def pop(self, key: str) -> Module:
        module = self._submodules()[key]
        delattr(self, key)
        return module

    def clear(self) -> None:
        for key in self:
            del self[key]

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        for key, module in dict(modules).items():
            self[key] = module
