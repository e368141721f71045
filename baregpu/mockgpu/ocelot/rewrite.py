"""Turns one kernel of a modern PTX module into a module that gpuocelot's `ptx_run` takes.

That runs a module's first kernel, parses nothing newer than sm_35, and knows no variables in global memory.
"""

import functools
import itertools
import re
from dataclasses import dataclass

from baregpu.core.image import Dim3
from baregpu.core.units import align_up
from baregpu.mockgpu.ocelot import instructions
from baregpu.mockgpu.ocelot.rules import Unsupported
from baregpu.mockgpu.ptx import InvalidLaunch
from baregpu.mockgpu.ptx.parser import MAX_QUOTED, NAME, Block, Declaration, Function, Module, Statement

HEADER = ".version 3.2\n.target sm_35\n.address_size 64"
SCALAR_BITS = (8, 16, 32, 64)

HIDDEN_PARAMETERS = [".param .u64 ocelot_time", ".param .u64 ocelot_threads"]

_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")
_NAME = re.compile(rf"(?<![\w.]){NAME}(?:\.[xyz]\b)?")
_INDEX = re.compile(r"%(?:tid|ctaid)\.[xyz]")


@dataclass(frozen=True, slots=True)
class Program:
    text: bytes
    parameter_sizes: tuple[int, ...]

    def arguments(self, bank: bytes) -> list[int]:
        """Each parameter's bits. The hidden ones follow them."""
        values, end = [], 0
        for size in self.parameter_sizes:
            end = align_up(end, size) + size
            values.append(int.from_bytes(bank[end - size : end], "little"))
        if end > len(bank):
            raise InvalidLaunch(f"the kernel has {end} bytes of parameters, and the constant bank only {len(bank)}")
        return values


@functools.lru_cache(maxsize=1024)
def rewrite(ptx: str, kernel: str, variables: tuple[tuple[str, int], ...], ntid: Dim3, nctaid: Dim3) -> Program:
    """Raises InvalidLaunch, which names what gpuocelot cannot run."""
    module = Module(ptx)
    function = module.functions.get(kernel)
    if function is None or not function.is_entry:
        raise InvalidLaunch(f"the PTX has no kernel {kernel[:MAX_QUOTED]!r}")
    sizes = {
        f"%{name}.{axis}": str(size)
        for name, triple in (("ntid", ntid), ("nctaid", nctaid))
        for axis, size in zip("xyz", triple, strict=True)
    }
    try:
        text = _Writer(module, dict(variables), sizes).module(kernel, function)
    except Unsupported as error:
        raise InvalidLaunch(f"gpuocelot cannot run {error}; leave out engine=ocelot to use the mock's own") from None
    return Program(text.encode(), tuple(parameter.size for parameter in function.parameters))


class _Writer:
    """gpuocelot has no inner blocks, so everything gets a new name. Only what is used is declared."""

    def __init__(self, module: Module, addresses: dict[str, int], sizes: dict[str, str]) -> None:
        variables = {variable.name: variable for variable in module.variables}
        self._addresses = addresses
        self._sizes = sizes
        self._numbers = itertools.count()
        self._scopes: list[tuple[dict[str, Declaration], dict[str, str]]] = [(variables, {})]
        """What each open block declares, and the new names that it has given."""
        self._outside: list[str] = []
        self._declarations: list[str] = []
        self._code: list[str] = []
        self._branches = self._reads_time = False

    def module(self, name: str, function: Function) -> str:
        parameters = []
        for number, parameter in enumerate(function.parameters):
            if parameter.bits not in SCALAR_BITS or parameter.size * 8 != parameter.bits:
                raise Unsupported(f"the parameter {parameter.name[:MAX_QUOTED]}, which is no scalar")
            self._scopes[0][1][parameter.name] = f"parameter{number}"
            parameters.append(f".param .u{parameter.bits} parameter{number}")
        self._block(function.body)
        # The time of the dispatch is a true reading, but a loop that waits for a later one would never end.
        if self._reads_time and self._branches:
            raise Unsupported("%globaltimer in a kernel with branches")
        exchange = [instructions.EXCHANGE] if any("ocelot_exchange" in line for line in self._code) else []
        head = [HEADER, *self._outside, f".entry kernel_{name}({', '.join(parameters + HIDDEN_PARAMETERS)})", "{"]
        code = [*instructions.PROLOGUE, *self._code, *instructions.EPILOGUE]
        return "\n".join([*head, *instructions.TEMPORARIES, *exchange, *self._declarations, *code, "}\n"])

    def _block(self, block: Block) -> None:
        declared = {item.name: item for item in block.items if isinstance(item, Declaration)}
        labels = {item: f"label{next(self._numbers)}" for item in block.items if isinstance(item, str)}
        self._scopes.append((declared, labels))
        for item in block.items:
            if isinstance(item, Block):
                self._block(item)
            elif isinstance(item, str):
                self._code.append(f"{labels[item]}:")
            elif isinstance(item, Statement):
                self._statement(item)
        self._scopes.pop()

    def _statement(self, statement: Statement) -> None:
        if not instructions.is_known(statement.opcode):
            raise Unsupported(f"the instruction {statement.opcode[:MAX_QUOTED]}")
        self._branches |= statement.opcode.startswith("bra")
        lines: list[str] = []
        operands = _NAME.sub(lambda found: self._resolve(found[0], lines), statement.operands)
        lines += instructions.translate(statement.opcode, [text.strip() for text in _OPERAND.findall(operands)])
        if statement.guard:
            negated, guard = statement.guard.startswith("!"), self._resolve(statement.guard.lstrip("! \t"), lines)
            if len(lines) == 1:
                lines = [f"@{'!' * negated}{guard} {lines[0]}"]
            else:
                label = f"label{next(self._numbers)}"
                lines = [f"@{'!' * (not negated)}{guard} bra {label};", *lines, f"{label}:"]
        self._code += lines

    def _resolve(self, name: str, lines: list[str]) -> str:
        """What stands for a name. `lines` gets what must run first."""
        stem = name.rstrip("0123456789")
        for declared, given in reversed(self._scopes):
            if name in given:
                return given[name]
            declaration = declared.get(name) or declared.get(stem)
            if declaration is None or (declaration.name != name and not declaration.numbered):
                continue
            if declaration.space not in ("global", "const"):
                given[name] = self._declare(declaration)
                return given[name]
            if name not in self._addresses:
                raise Unsupported(f"the variable {name[:MAX_QUOTED]}, whose address the launch does not give")
            lines.append(f"mov.u64 %ocelot_address, {self._addresses[name]};")
            return "%ocelot_address"
        if name == "%globaltimer":
            self._reads_time = True
            lines.append("ld.param.u64 %ocelot_address, [ocelot_time];")
            return "%ocelot_address"
        if name == "_" or name in self._sizes or _INDEX.fullmatch(name):
            return self._sizes.get(name, name)
        raise Unsupported(f"a kernel that uses {name[:MAX_QUOTED]}")

    def _declare(self, declaration: Declaration) -> str:
        space, bits, number = declaration.space, declaration.bits, next(self._numbers)
        if space == "reg" and (bits == 1 or bits in SCALAR_BITS):
            self._declarations.append(f".reg .{'pred' if bits == 1 else f'b{bits}'} %r{number};")
            return f"%r{number}"
        if space not in ("shared", "local"):
            raise Unsupported(f"{declaration.name[:MAX_QUOTED]}, a .{space} of {bits} bits")
        text = f".{space} .align {declaration.alignment} .b8 array{number}"
        if declaration.size:
            self._declarations.append(f"{text}[{declaration.size}];")
        else:
            self._outside.append(f".extern {text}[];")
        return f"array{number}"
