"""Sharding a module's tensors by their names."""

import fnmatch
from collections.abc import Mapping, Sequence

from baregpu.nn.parameter import lay_out
from baregpu.tensor.placement import Devices
from baregpu.tensor.sharding import Layout, chosen_layout, listed
from baregpu.tensor.tensor import Tensor, shape_of

Cut = int | tuple[int, Sequence[int]] | None


def shard_tensors(tensors: Mapping[str, Tensor], devices: Devices, axes: Mapping[str, Cut]) -> None:
    """A misfit changes nothing. A tensor with several names follows the first pattern that matches any."""
    place = listed(devices)
    if not isinstance(axes, Mapping) or not all(isinstance(pattern, str) for pattern in axes):
        raise TypeError(f"axes must map patterns to axes, as {{'*.weight': 0}} does, not be {axes!r}")
    layouts: dict[Tensor, Layout] = {}
    for pattern, cut in axes.items():
        names = [name for name in tensors if fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise ValueError(f"no parameter or buffer has a name like {pattern!r}")
        axis, sizes = cut if isinstance(cut, tuple | list) and len(cut) == 2 else (cut, None)
        for name in names:
            if tensors[name] not in layouts:
                try:
                    layouts[tensors[name]] = chosen_layout(shape_of(tensors[name]), place, axis, sizes)
                except (TypeError, ValueError, IndexError) as error:
                    raise type(error)(f"cannot shard {name!r}: {error}") from None
    for tensor in dict.fromkeys(tensors.values()):
        lay_out(tensor, place, layouts.get(tensor))
