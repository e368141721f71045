"""NVIDIA's words: bit ranges whose values have names, as its class headers give them."""

from __future__ import annotations

from collections.abc import Mapping

from baregpu.core.registers import BitFields


class NamedBits(BitFields):
    """Bit fields that take a number, or NVIDIA's name for one: `encode(LOCATION="PCI")`."""

    def __init__(
        self, name: str, fields: Mapping[str, tuple[int, int]], values: Mapping[str, Mapping[str, int]]
    ) -> None:
        super().__init__(name, fields)
        self.values = values

    def value(self, field: str, name: str) -> int:
        """The number that `name` stands for in `field`."""
        known = self.values.get(field, {})
        if name not in known:
            raise ValueError(f"{self[field].name} has no value {name}; it has {', '.join(known) or 'only numbers'}")
        return known[name]

    def encode(self, **values: int | str) -> int:
        return super().encode(**self._numbers(values))

    def update(self, word: int, /, **values: int | str) -> int:
        return super().update(word, **self._numbers(values))

    def named(self, word: int) -> dict[str, int | str]:
        """Like `decode`, with the first name of each value that has one."""
        return {
            field: next((name for name, known in self.values.get(field, {}).items() if known == number), number)
            for field, number in self.decode(word).items()
        }

    def _numbers(self, values: Mapping[str, int | str]) -> dict[str, int]:
        return {key: self.value(key, value) if isinstance(value, str) else value for key, value in values.items()}


class Method(NamedBits):
    """The data word of a method, which is `offset` bytes into its class."""

    def __init__(
        self, name: str, offset: int, fields: Mapping[str, tuple[int, int]], values: Mapping[str, Mapping[str, int]]
    ) -> None:
        super().__init__(name, fields, values)
        self.offset = offset


class NvRegister(NamedBits):
    """A 32-bit register at byte `offset`, or the first of `count` that are `stride` bytes apart."""

    def __init__(
        self,
        name: str,
        offset: int,
        fields: Mapping[str, tuple[int, int]],
        values: Mapping[str, Mapping[str, int]],
        stride: int = 0,
        count: int = 1,
    ) -> None:
        super().__init__(name, fields, values)
        self.offset = offset
        self.stride = stride
        self.count = count

    def at(self, index: int) -> NvRegister:
        """One register of an array."""
        if not 0 <= index < self.count:
            raise ValueError(f"{self.name} has no element {index}; it has {self.count}")
        return NvRegister(f"{self.name}({index})", self.offset + index * self.stride, self.places, self.values)
