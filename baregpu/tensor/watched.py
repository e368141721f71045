"""Objects whose attributes a recording follows, however deep inside the jitted function they are used."""

import weakref
from typing import TYPE_CHECKING, Any

from baregpu.tensor.context import context, state_changed
from baregpu.tensor.trace import MISSING, Reading, outside
from baregpu.tensor.values import contents


class Watched:
    """A recording holds only while the attributes that it read are the same, and a replay sets those that it set.

    After changing the contents of a list or a dict that an attribute holds, call `state_changed`.
    """

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattribute__(self, name):
            if context.trace is not None:
                _note_read(self, name)
            return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        if context.trace is not None and attributes(self).get(name, MISSING) is value:
            context.trace.written[id(self), name] = weakref.ref(self), value
        state_changed()

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        state_changed()


def attributes(owner: Watched) -> dict[str, Any]:
    """Like `vars`, but unseen by a recording."""
    found: dict[str, Any] = object.__getattribute__(owner, "__dict__")
    return found


def held(owner: Watched, name: str) -> Any:
    return attributes(owner) if name == "__dict__" else attributes(owner).get(name, MISSING)


def _note_read(owner: Watched, name: str) -> None:
    trace, key = context.trace, (id(owner), name)
    assert trace is not None
    # An id may have been that of an object which is gone.
    if not any(key in notes and notes[key][0]() is owner for notes in (trace.read, trace.written)):
        value, objects = held(owner, name), dict[int, object]()
        with outside():
            trace.read[key] = Reading(weakref.ref(owner), value, contents(value, objects), objects)
