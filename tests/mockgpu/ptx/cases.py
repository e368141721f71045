"""Small kernels, one for each form of instruction, with results that owe nothing to the engine.

tests/conformance/test_ptx_instructions.py runs them, on the mock or on a real GPU.
"""

from tests.mockgpu.ptx import float_cases, integer_cases, packed_cases, program_cases

GROUPS = {
    "integers": integer_cases.arithmetic,
    "logic": integer_cases.logic,
    "floats": float_cases.arithmetic,
    "mixed precision": float_cases.mixed_precision,
    "approximations": float_cases.approximations,
    "comparisons": float_cases.comparisons,
    "conversions": float_cases.conversions,
    "small floats": packed_cases.small_floats,
    "packed": packed_cases.packed,
    "memory": program_cases.memory,
    "atomics": program_cases.atomics,
    "lanes": program_cases.lanes,
    "control": program_cases.control,
}


def cases_of(group, chip):
    return [case for case in GROUPS[group]() if case.since <= int(chip.removeprefix("sm_"))]
