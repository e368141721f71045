"""Handlers are compiled in batches, but each only once."""

import shutil

from tests.machines import run_python

PROGRAM = """
    import baregpu as bg
    from baregpu.mockgpu.engine import handlers
    made, make = [], handlers.handler_ir
    handlers.handler_ir = lambda isa, name, *rest: made.append(name) or make(isa, name, *rest)
    x = bg.asarray([1.0, 2.0])
    assert ({expression}).numpy().tolist() == {result}
    print(*made, sep="\\n")
"""


def test_a_later_process_compiles_only_what_is_new_or_lost(tmp_path):
    def compiled(expression, result):
        program = PROGRAM.format(expression=expression, result=result)
        return set(run_python(program, MOCKGPU="sm_89", BAREGPU_CACHE=str(tmp_path)).splitlines()) - {""}

    first, second = compiled("x + x", [2, 4]), compiled("x * x", [1, 4])
    assert 0 < len(second) < len(first) and not first & second
    shutil.rmtree(tmp_path / "handlers")
    assert compiled("x + x", [2, 4]) == first
