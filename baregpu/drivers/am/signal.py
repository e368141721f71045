"""The form of signals, which AMD's packets store and poll themselves."""

from baregpu.hcq.epochs import LOW_WORD, slot_offset, stores

__all__ = ["LOW_WORD", "slot_offset", "stores"]
