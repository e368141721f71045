"""Adreno's instruction set."""

from tools.autogen.isaspec import InstructionSet
from tools.autogen.targets.packages import MESA_FREEDRENO

TARGETS = {
    "ir3": InstructionSet(
        "The instructions of ir3, as the Adreno 630 has them.",
        MESA_FREEDRENO,
        ("src/freedreno/isa/ir3.xml",),
        (),
        generation=630,
        later_generations=(740, 830),
    ),
}
