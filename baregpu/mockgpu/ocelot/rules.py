"""How a rule says what stands for an instruction that gpuocelot lacks or gets wrong.

Each gives exactly the result that the PTX ISA defines. In the rules' comments, "it" is gpuocelot at b16039dc.
"""

import re
from collections.abc import Callable

LETTERS = {"16": "h", "32": "w", "64": "d"}
FLOAT = r"f(?:32|64)"
_FIRST_FOR_LITERALS = 8


class Unsupported(Exception):
    """Its text completes "gpuocelot cannot run ..."."""


Rule = Callable[..., str]
RULES: list[tuple[re.Pattern[str], int, Rule]] = []


def rule(pattern: str, operands: int) -> Callable[[Rule], Rule]:
    """The function gets the pattern's groups and then the operands. It writes the destination last.

    In its text, #p, #h, #w and #d with a digit are temporaries: predicates, and 16, 32 and 64 bits.
    """

    def register(function: Rule) -> Rule:
        RULES.append((re.compile(pattern), operands, function))
        return function

    return register


def is_literal(operand: str) -> bool:
    return operand[0] in "-0123456789"


def in_registers(kind: str, *operands: str) -> tuple[str, ...]:
    """Code that loads the operands, and then their registers. Sequences use each operand with several types."""
    names = [f"#{LETTERS[kind[1:]]}{_FIRST_FOR_LITERALS + number}" for number in range(len(operands))]
    return "".join(f"mov.{kind} {name}, {operand};" for name, operand in zip(names, operands, strict=True)), *names
