"""The registers that a client's packets can reach."""

from __future__ import annotations

from baregpu.autogen import a6xx
from baregpu.core.adreno_bits import AdrenoRegister
from baregpu.core.registers import WORD_BITS
from baregpu.mockgpu.adreno import card
from baregpu.mockgpu.adreno.packets import Fields, IllegalPacket, register_name

WORD_MASK = (1 << WORD_BITS) - 1

_MODELLED = {register.offset + word for register in a6xx.REGISTERS for word in range(register.words)}


def check_access(offset: int, *, write: bool) -> None:
    protected = card.HIDDEN_REGISTERS + card.READ_ONLY_REGISTERS if write else card.HIDDEN_REGISTERS
    if any(first <= offset <= last for first, last in protected):
        verb = "write" if write else "read"
        raise IllegalPacket(f"a client may not {verb} {register_name(offset)} (a630_protected_regs in adreno_a6xx.c)")
    if offset not in _MODELLED:
        raise IllegalPacket(f"the mock does not model {register_name(offset)}")


class Registers(dict[int, int]):
    """By offset, those that this submission has written. Other processes and power collapse leave no others."""

    def __missing__(self, offset: int) -> int:
        raise IllegalPacket(
            f"this submission has not set {register_name(offset)}, and no state is left from an earlier one "
            "(tu_init_hw, fd6_emit_restore)"
        )

    def value(self, register: AdrenoRegister) -> int:
        low = self[register.offset]
        return low if register.words == 1 else self[register.offset + 1] << WORD_BITS | low

    def fields(self, register: AdrenoRegister) -> Fields:
        return Fields(register, self.value(register))

    def read(self, offset: int, count: int = 1) -> list[int]:
        """As a packet does it. The halves of the counter are from one moment."""
        now, start = card.always_on_counter(), a6xx.CP_ALWAYS_ON_COUNTER.offset
        counter = {start: now & WORD_MASK, start + 1: now >> WORD_BITS}
        offsets = range(offset, offset + count)
        for each in offsets:
            check_access(each, write=False)
        return [counter[each] if each in counter else self[each] for each in offsets]
