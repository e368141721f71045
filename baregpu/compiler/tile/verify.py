"""The tile IR's verifier. It refuses what a chip cannot do, since LLVM would abort the process instead."""

import math
import operator
import re

from baregpu.compiler.index import Var, variables
from baregpu.compiler.ops import COMPOSITE, Op, type_problem
from baregpu.compiler.tile.expr import TRUE, Array, Expr, Form, Image, Quick, Space, lanes
from baregpu.compiler.tile.program import Barrier, If, Loop, Native, Statement, Store, TileKernel, launch_grid
from baregpu.core.chips import Chip
from baregpu.core.dtypes import bool_, float16, float32
from baregpu.core.errors import CompileError
from baregpu.core.units import align_up

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,199}")


def verify_tile(kernel: TileKernel, chip: Chip) -> None:
    _Verifier(kernel, chip).run()


class _Verifier:
    def __init__(self, kernel: TileKernel, chip: Chip) -> None:
        self.kernel = kernel
        self.chip = chip
        self.checked: set[Expr] = set()
        self.unrolled: set[Var] = set()

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise CompileError(f"kernel {self.kernel.name[:200]!r} on {self.chip.name}: {problem}")

    def run(self) -> None:
        kernel, chip = self.kernel, self.chip
        self.require(_NAME.fullmatch(kernel.name), "a name has 1 to 200 letters, digits and underscores")
        threads = math.prod(kernel.block)
        self.require(1 <= threads <= chip.max_block_threads, f"a block has 1 to {chip.max_block_threads} threads")
        self.require(kernel.block[2] <= chip.max_block_z, f"a block has at most {chip.max_block_z} threads along z")
        grid, largest = launch_grid(kernel, chip), (chip.max_groups_x, chip.max_groups_yz, chip.max_groups_yz)
        self.require(all(map(operator.le, grid, largest)), f"the grid {grid} exceeds {largest}")
        shared = sum(align_up(array.size * array.dtype.itemsize, array.alignment) for array in kernel.shared_arrays)
        shared = shared if chip.vendor == "cpu" else kernel.shared_bytes
        room = max(chip.max_static_shared_bytes or 0, chip.max_shared_bytes)
        self.require(shared <= room, f"{shared} bytes of shared memory exceed {room}")
        scalars = [parameter for parameter in kernel.parameters if isinstance(parameter, Var)]
        self.body(kernel.body, {*kernel.group_ids, *kernel.thread_ids, *scalars})

    def body(self, body: list[Statement], scope: set[Var]) -> None:
        for statement in body:
            match statement:
                case Store(array, index, value, mask):
                    self.require(array.writable, f"{array.name} is read-only")
                    self.require(value.dtype is array.dtype, f"{array.name} cannot hold {value.dtype}")
                    self.require(mask.dtype is bool_, "a mask is boolean")
                    self.require(mask is TRUE or array.space is not Space.REGISTER, "registers take no mask")
                    self.access(array, variables(index))
                    vector = {*lanes(variables(index)), *filter(None, [array.lane])}
                    self.in_scope(variables(index) | self.value(value) | self.value(mask), scope | vector)
                case Loop(variable, count, unrolled, inner):
                    self.require(isinstance(count, int) or not unrolled, "an unrolled loop needs a constant count")
                    self.in_scope(variables(count), scope)
                    self.unrolled |= {variable} if unrolled else set()
                    self.body(inner, scope | {variable})
                case If(condition, inner):
                    self.require(condition.dtype is bool_, "a condition is boolean")
                    self.in_scope(self.value(condition), scope)
                    self.body(inner, scope)
                case Barrier():
                    alone = math.prod(self.kernel.block) == 1
                    self.require(self.chip.vendor != "cpu" or alone, "threads run one after another, so no barrier")
                case Native():
                    self.native(statement, scope)

    def native(self, call: Native, scope: set[Var]) -> None:
        intrinsic, chip = call.intrinsic, self.chip
        self.require(chip.name in intrinsic.chips and not chip.plain_kernels, f"this chip has no {intrinsic}")
        in_waves = self.kernel.block[0] % chip.wave_size == 0
        self.require(in_waves or not intrinsic.whole_wave, f"{intrinsic} needs whole waves of {chip.wave_size} threads")
        self.require(len(call.operands) == len(intrinsic.operands), f"{intrinsic} takes other operands")
        for operand, passed in zip(call.operands, intrinsic.operands, strict=True):
            vector = lanes(self.value(operand))
            fits = operand.dtype is passed.dtype and all(lane.hi + 1 == passed.width for lane in vector)
            self.require(fits, f"{intrinsic} takes {passed.width} of {passed.dtype}")
            if passed.llvm_type.startswith("ptr"):
                self.require(operand.op is Form.ADDRESS, f"{intrinsic} takes the address of an element")
            self.in_scope(operand.variables, scope.union(vector))

    def in_scope(self, used: frozenset[Var], scope: set[Var]) -> None:
        self.require(used <= scope, f"{sorted(map(str, used - scope))} used out of scope")

    def access(self, array: Array, used: frozenset[Var]) -> None:
        self.require(len(lanes(used)) <= 1, "an index depends on two lanes")
        if array.space is Space.REGISTER:
            self.require(used <= self.unrolled, f"{array.name} is indexed by a value known only at run time")
        else:
            self.require(array in self.kernel.parameters + self.kernel.shared_arrays, f"{array.name} is not declared")

    def image(self, image: Image) -> None:
        array, texture = image
        self.require(self.chip.vendor == "qcom", "this chip reads no textures")
        self.require(array in self.kernel.parameters and not array.writable, "an image shows an input")
        self.require(array.dtype in (float16, float32), f"an image cannot hold {array.dtype}")
        self.require(texture.pitch * texture.height <= array.size * array.dtype.itemsize, "an image exceeds its array")

    def value(self, root: Expr) -> frozenset[Var]:
        stack = [root]
        while stack:
            value = stack.pop()
            if value in self.checked:
                continue
            self.checked.add(value)
            stack += value.operands
            self.require(len(lanes(value.variables)) <= 1, "a value depends on two lanes")
            if isinstance(value.op, Op):
                problem = type_problem(value.op, value.dtype, [operand.dtype for operand in value.operands])
                self.require(problem is None and value.op not in COMPOSITE, problem or f"{value.op} was not expanded")
            elif value.op is Form.LOAD:
                self.access(value.arg[0], variables(value.arg[1]))
            elif value.op is Form.REPEAT:
                state, following = value.arg
                self.require([v.dtype for v in state] == [v.dtype for v in following], "a state changes its dtypes")
                self.require(
                    all(v.variables <= value.variables for v in following), "a step reads what its start does not"
                )
                stack += following
            elif value.op is Form.TEXEL:
                self.image(value.arg)
                self.require(not any(lanes(each.variables) for each in value.operands), "a texel has one place")
            elif value.op is Form.SHUFFLE:
                self.require(self.chip.shuffles, "the back end of this chip has no shuffles")
                self.require(0 < value.arg < self.chip.wave_size, f"a shuffle by {value.arg} leaves the wave")
            elif value.op is Form.JOIN:
                width, rest = divmod(value.arg.hi + 1, len(value.operands))
                alike = all(operand.dtype is value.dtype for operand in value.operands)
                widths = {lane.hi + 1 for operand in value.operands for lane in lanes(operand.variables)}
                self.require(alike and not rest and widths <= {width}, "the parts do not make up the vector")
            elif value.op is Form.ADDRESS:
                space = value.arg[0].space
                in_memory = space is Space.GLOBAL or (space is Space.SHARED and self.chip.vendor != "cpu")
                self.require(in_memory and not lanes(value.variables), "an address is that of one element in memory")
                self.access(value.arg[0], value.variables)
            elif value.op is Form.QUICK:
                self.require(self.chip.vendor in ("amd", "nv"), f"this chip has no quick {value.arg}")
                wanted = [float32] * (2 if value.arg is Quick.MAXIMUM else 1)
                self.require([each.dtype for each in value.operands] == wanted, f"quick {value.arg} takes {wanted}")
        return root.variables
