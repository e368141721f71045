"""The tile IR's printer."""

from baregpu.compiler.index import Dim, Index, Quotient, Remainder, Var
from baregpu.compiler.tile.expr import TRUE, Array, Computed, Expr, Form
from baregpu.compiler.tile.program import Barrier, If, Loop, Native, Statement, Store, TileKernel


def format_tile(kernel: TileKernel) -> str:
    def declare(thing: Array | Var) -> str:
        return thing.key if isinstance(thing, Var) else f"{thing.name}: {thing.dtype}[{thing.size}]"

    lines = [
        f"kernel {kernel.name}({', '.join(map(declare, kernel.parameters))}) grid={kernel.grid} block={kernel.block}"
    ]
    lines += [f"  {declare(array)}" for array in kernel.shared_arrays]
    _format_body(kernel.body, "  ", lines)
    return "\n".join(lines)


def _format_body(body: list[Statement], indent: str, lines: list[str]) -> None:
    for statement in body:
        names: dict[Expr, str] = {}
        match statement:
            case Store(array, index, value, mask):
                suffix = "" if mask is TRUE else f" if {_name(mask, names, indent, lines)}"
                target = f"{array.name}[{_index(index, names, indent, lines)}]"
                lines.append(f"{indent}{target} = {_name(value, names, indent, lines)}{suffix}")
            case Loop(variable, count, unrolled, inner):
                lines.append(f"{indent}{'unrolled ' * unrolled}for {variable} below {count}:")
                _format_body(inner, indent + "  ", lines)
            case If(condition, inner):
                lines.append(f"{indent}if {_name(condition, names, indent, lines)}:")
                _format_body(inner, indent + "  ", lines)
            case Barrier():
                lines.append(f"{indent}barrier")
            case Native(intrinsic, operands, result):
                given = ", ".join([_name(operand, names, indent, lines) for operand in operands])
                lines.append(f"{indent}{f'{result.name}[0] = ' if result else ''}{intrinsic}({given})")


def _index(index: Dim, names: dict[Expr, str], indent: str, lines: list[str]) -> str:
    text = str(index)
    atoms = list(index.terms) if isinstance(index, Index) else []
    for atom in atoms:
        if isinstance(atom, Computed):
            text = text.replace(atom.key, _name(atom.value, names, indent, lines))
        elif isinstance(atom, Quotient | Remainder):
            atoms += atom.dividend.terms
    return text


def _name(value: Expr, names: dict[Expr, str], indent: str, lines: list[str]) -> str:
    """Print what `value` needs, each shared part once, and return the name that stands for it."""
    if value.op is Form.CONSTANT:
        return str(value.dtype.decode(value.arg))
    if value not in names:
        parts = [_name(operand, names, indent, lines) for operand in value.operands]
        if value.op in (Form.LOAD, Form.ADDRESS):
            parts.insert(0, f"{value.arg[0].name}[{_index(value.arg[1], names, indent, lines)}]")
        elif value.op is Form.REPEAT:
            state, following = ([_name(each, names, indent + "  ", lines) for each in side] for side in value.arg)
            parts.append(f"({', '.join(state)}) -> ({', '.join(following)})")
        elif value.op is Form.TEXEL:
            parts.insert(0, str(value.arg))
        elif value.arg is not None:
            parts.append(_index(value.arg, names, indent, lines))
        names[value] = f"%{len(names)}"
        lines.append(f"{indent}{names[value]}: {value.dtype} = {value.op} {', '.join(parts)}")
    return names[value]
