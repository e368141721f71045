"""A parameter group."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from baregpu.optim.number import Number, checked
from baregpu.tensor.context import state_changed
from baregpu.tensor.tensor import Tensor
from baregpu.tensor.trace import outside
from baregpu.tensor.watched import Watched

ON_DEVICE = frozenset(["lr", "momentum", "dampening", "weight_decay", "eps"])


class Group(Watched, MutableMapping[str, Any]):
    """Like PyTorch's dict. Its rates are Python floats, except while jit records: then they are tensors."""

    def __init__(self, params: list[Tensor], options: Mapping[str, Any]) -> None:
        self._entries: dict[str, Any] = {"params": params}
        self._zeros: frozenset[str] = frozenset()
        self.update(options)

    def __getitem__(self, key: str) -> Any:
        entry = self._entries[key]
        if key == "betas":
            return tuple(beta.get() for beta in entry)
        return entry.get() if key in ON_DEVICE else entry

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "betas":
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise ValueError(f"betas must be two numbers, not {value!r}")
            betas = [checked("each of betas", beta, below=1) for beta in value]
            if key not in self._entries:
                self._put(key, (self._number(), self._number()))
            for number, beta in zip(self._entries[key], betas, strict=True):
                number.set(beta)
        elif key in ON_DEVICE:
            # A schedule may end a rounding error below zero.
            value = value if key == "lr" and key in self._entries and isinstance(value, float) else checked(key, value)
            if key not in self._entries:
                self._put(key, self._number())
            self._entries[key].set(value)
            if key != "lr" and (key in self._zeros) != (not isinstance(value, Tensor) and value == 0):
                self._zeros ^= {key}
        else:
            self._put(key, value)

    def __delitem__(self, key: str) -> None:
        del self._entries[key]
        state_changed()

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        with outside():
            return repr(dict(self))

    def _put(self, key: str, entry: Any) -> None:
        self._entries[key] = entry
        state_changed()

    def _number(self) -> Number:
        return Number(0.0, self._entries["params"][0].device)

    def is_zero(self, key: str) -> bool:
        """Known on the host, so that an update can leave out a term. A change gives a new recording."""
        return key in self._zeros

    def tensors(self) -> dict[str, Tensor]:
        """The rates, in float64. The betas are `beta1` and `beta2`."""
        found = {key: entry for key, entry in self._entries.items() if key in ON_DEVICE}
        found |= {f"beta{place}": beta for place, beta in enumerate(self._entries.get("betas", ()), 1)}
        return {key: number.tensor() for key, number in found.items()}
