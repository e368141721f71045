"""From machine instructions on virtual registers to a kernel: the passes in order (docs/ir3-compiler.md)."""

from dataclasses import dataclass

from baregpu.compiler.ir3.assemble import budget
from baregpu.compiler.ir3.assemble.allocate import allocate
from baregpu.compiler.ir3.assemble.code import FIRST_SHARED, Operation, lay_out
from baregpu.compiler.ir3.assemble.encode import encode
from baregpu.compiler.ir3.assemble.flatten import flatten
from baregpu.compiler.ir3.assemble.listing import format_operation
from baregpu.compiler.ir3.assemble.repeats import merge_repeats
from baregpu.compiler.ir3.assemble.schedule import schedule
from baregpu.compiler.ir3.assemble.waits import insert_waits
from baregpu.compiler.ir3.machine import Program, verify_machine
from baregpu.core.adreno_image import MAX_PRIVATE_BYTES, MAX_VECTORS, AdrenoKernel
from baregpu.core.errors import CompileError


@dataclass(frozen=True, slots=True)
class Assembly:
    kernel: AdrenoKernel
    operations: list[Operation]
    """Up to `end`, without the padding."""

    def listing(self) -> str:
        """One instruction a line, as Mesa's disassembler prints it."""
        return "\n".join(map(format_operation, self.operations))


def assemble(program: Program, max_vectors: int = MAX_VECTORS) -> Assembly:
    """`max_vectors` lowers the registers that a thread may use, in fours. Raises CompileError."""
    verify_machine(program)
    registers = budget.registers_per_thread(program.signature, max_vectors)
    flat = flatten(program)
    budget.check_branch_stack(program.signature, flat.branch_stack)
    allocation = allocate(schedule(flat.steps, registers), registers)
    if allocation.private_bytes > MAX_PRIVATE_BYTES:
        raise CompileError(f"kernel {program.signature.name!r} spills more than {MAX_PRIVATE_BYTES} bytes per thread")
    insert_waits(allocation.blocks)
    merge_repeats(allocation.blocks)
    operations = lay_out(allocation.blocks)
    kernel = AdrenoKernel(
        signature=program.signature,
        code=encode(operations),
        constants=flat.constants,
        full_vectors=allocation.vectors,
        wave_size=budget.WAVE_SIZE,
        branch_stack=flat.branch_stack,
        private_bytes=allocation.private_bytes,
        private_per_wave=allocation.private_bytes > 0,  # since each ldp and stp moves one register
        thread_id_register=allocation.thread_id_register,
        group_id_register=FIRST_SHARED if flat.reads_group_id else None,
        textures=program.textures,
    )
    return Assembly(kernel, operations)
