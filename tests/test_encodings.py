import itertools

import pytest

from baregpu.autogen import ir3
from baregpu.core.encodings import find


def test_a_known_word():
    word = ir3.INSTRUCTIONS["add.u"].encode(
        DST=12, FULL=1, SRC1=ir3.MULTISRC["gpr"].encode(SRC=0), SRC2=ir3.MULTISRC["const"].encode(SRC=17)
    )
    assert word == 0x4210000C10110000  # Mesa's assembler, for add.u r3.x, r0.x, c4.y
    assert find(ir3.CATEGORIES[word >> ir3.CATEGORY_SHIFT].values(), word).name == "add.u"


@pytest.mark.parametrize("offset", [-4096, -1, 0, 4095])
def test_signed_fields_keep_their_sign(offset):
    load = ir3.INSTRUCTIONS["ldg"]
    assert load.decode(load.encode(OFF=offset, SIZE=1))["OFF"] == offset


@pytest.mark.parametrize("fields", [{"OFF": 4096}, {"OFF": -4097}, {"DST": 256}, {"DST": -1}, {"SS": 1}])
def test_what_does_not_fit_is_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        ir3.INSTRUCTIONS["ldg"].encode(**fields)


@pytest.mark.parametrize("table", [ir3.INSTRUCTIONS, ir3.MULTISRC, ir3.CAT3_SRC])
def test_no_encoded_word_has_two_meanings(table):
    def fixed(encoding):  # with the ignored bits, which an encoder leaves at zero
        # OFFSET_LO lies over the opcode of older instructions, and this chip has no such offsets.
        places = [place for name, place in encoding.fields.items() if name != "OFFSET_LO"]
        fields = {bit for shift, width, _ in places for bit in range(shift, shift + width)}
        return encoding.mask | ~sum(1 << bit for bit in fields)

    masks = {name: fixed(encoding) for name, encoding in table.items()}
    pairs = itertools.permutations(table.values(), 2)
    assert [(a.name, b.name) for a, b in pairs if not (a.bits ^ b.bits) & masks[a.name] & b.mask] == []
