"""Writes LLVM IR text through Python operators, so that an opcode's meaning fits in a lambda.

A value is a scalar or a vector of lanes, and its type carries signedness. Scalars and Python numbers
spread over the lanes of the other operand. Addresses are plain 64-bit integers. Shift counts wrap,
as on every GPU, and there is no integer division of vectors: no operator traps or yields poison.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

_FLOAT_NAMES = {16: "half", 32: "float", 64: "double"}
_FLOAT_PACKING = {16: "e", 32: "f", 64: "d"}


class Type(NamedTuple):
    kind: str  # u, i or f: unsigned, signed or floating
    bits: int

    def text(self, lanes: int = 0) -> str:
        element = _FLOAT_NAMES[self.bits] if self.kind == "f" else f"i{self.bits}"
        return f"<{lanes} x {element}>" if lanes else element


BIT = Type("u", 1)
U8, U16, U32, U64 = (Type("u", bits) for bits in (8, 16, 32, 64))
I8, I16, I32, I64 = (Type("i", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("f", bits) for bits in (16, 32, 64))

Number: TypeAlias = "Value | int | float"


class Value:
    __slots__ = ("builder", "lanes", "name", "type")

    def __init__(self, builder: Builder, name: str, element: Type, lanes: int = 0) -> None:
        self.builder, self.name, self.type, self.lanes = builder, name, element, lanes

    def __str__(self) -> str:
        return f"{self.type.text(self.lanes)} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("an IR value has no truth value while the IR is being written")

    def __add__(self, other: Number) -> Value:
        return self._binary("fadd" if self.type.kind == "f" else "add", other)

    def __sub__(self, other: Number) -> Value:
        return self._binary("fsub" if self.type.kind == "f" else "sub", other)

    def __rsub__(self, other: Number) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Number) -> Value:
        return self._binary("fmul" if self.type.kind == "f" else "mul", other)

    def __truediv__(self, other: Number) -> Value:
        return self._binary("fdiv", other)

    def __rtruediv__(self, other: Number) -> Value:
        return self.like(other) / self

    def __and__(self, other: Number) -> Value:
        return self._binary("and", other)

    def __or__(self, other: Number) -> Value:
        return self._binary("or", other)

    def __xor__(self, other: Number) -> Value:
        return self._binary("xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return self._emit(f"fneg {self}") if self.type.kind == "f" else 0 - self

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.type.kind == "f" else where(self < 0, -self, self)

    def __lshift__(self, count: Value | int) -> Value:
        return self._binary("shl", self._shift_count(count))

    def __rshift__(self, count: Value | int) -> Value:
        return self._binary("ashr" if self.type.kind == "i" else "lshr", self._shift_count(count))

    def __lt__(self, other: Number) -> Value:
        return self.compare("lt", other)

    def __le__(self, other: Number) -> Value:
        return self.compare("le", other)

    def __gt__(self, other: Number) -> Value:
        return self.compare("gt", other)

    def __ge__(self, other: Number) -> Value:
        return self.compare("ge", other)

    def eq(self, other: Number) -> Value:
        return self.compare("eq", other)

    def ne(self, other: Number) -> Value:
        return self.compare("ne", other)

    def compare(self, relation: str, other: Number) -> Value:
        """`relation` is lt, le, gt, ge, eq or ne. With a NaN, all are false."""
        left, right = self._paired(other)
        if self.type.kind == "f":
            operation = f"fcmp o{relation}"
        else:
            operation = "icmp " + ("" if relation in ("eq", "ne") else "s" if self.type.kind == "i" else "u") + relation
        return self.builder.value(f"{operation} {left}, {right.name}", BIT, left.lanes)

    def divmod(self, divisor: Value) -> tuple[Value, Value]:
        """For the runtime alone: unsigned, and the divisor must not be zero."""
        return self._binary("udiv", divisor), self._binary("urem", divisor)

    def like(self, number: Number) -> Value:
        """`number` with this value's lanes and, if it is a Python number, this value's type."""
        if isinstance(number, Value):
            return number.spread(self.lanes)
        return self.builder.constant(number, self.type, self.lanes)

    def to(self, target: Type) -> Value:
        """Convert by value. A float must fit the integer type; `numerics.to_integer` sees to that."""
        source = self.type
        if source.kind == "f" and target.kind != "f":
            operation = "fptosi" if target.kind == "i" else "fptoui"
        elif source.kind != "f" and target.kind == "f":
            operation = "sitofp" if source.kind == "i" else "uitofp"
        elif source.bits == target.bits:
            return self.view(target)
        elif source.kind == "f":
            operation = "fpext" if target.bits > source.bits else "fptrunc"
        else:
            operation = "trunc" if target.bits < source.bits else "sext" if source.kind == "i" else "zext"
        return self.builder.value(f"{operation} {self} to {target.text(self.lanes)}", target, self.lanes)

    def view(self, target: Type, lanes: int | None = None) -> Value:
        """The same bits as another type."""
        lanes = self.lanes if lanes is None else lanes
        if target.text(lanes) == self.type.text(self.lanes):
            return Value(self.builder, self.name, target, lanes)
        return self.builder.value(f"bitcast {self} to {target.text(lanes)}", target, lanes)

    @property
    def unsigned(self) -> Value:
        return self.view(Type("u", self.type.bits))

    @property
    def signed(self) -> Value:
        return self.view(Type("i", self.type.bits))

    def intrinsic(self, name: str, *others: Number, flags: str = "") -> Value:
        """Call `llvm.<name>` on operands of this value's type."""
        arguments = ", ".join(str(operand) for operand in (self, *map(self.like, others)))
        return self._emit(f"call {self.type.text(self.lanes)} @llvm.{name}({arguments}{flags})")

    def spread(self, lanes: int) -> Value:
        if self.lanes or not lanes:
            return self
        single = self.builder.value(f"insertelement {self.type.text(1)} poison, {self}, i32 0", self.type, 1)
        return single.shuffle([0] * lanes)

    def lane(self, index: Value | int) -> Value:
        """One lane; the index wraps."""
        position = str(index & self.lanes - 1) if isinstance(index, Value) else f"i32 {index % self.lanes}"
        return self.builder.value(f"extractelement {self}, {position}", self.type)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes from this vector followed by `other`."""
        second = self if other is None else other
        picks = self.builder.vector(lanes, U32)
        return self.builder.value(f"shufflevector {self}, {second}, {picks}", self.type, len(lanes))

    def to_mask(self) -> Value:
        """A vector of bits as one integer, lane 0 lowest."""
        return self.view(Type("u", self.lanes), 0)

    def to_lanes(self) -> Value:
        """An integer as a vector of its bits."""
        return self.view(BIT, self.type.bits)

    def _shift_count(self, count: Value | int) -> Number:
        return (count.to(self.type) if isinstance(count, Value) else count) & self.type.bits - 1

    def _paired(self, other: Number) -> tuple[Value, Value]:
        right = self.like(other)
        return self.spread(right.lanes), right

    def _binary(self, operation: str, other: Number) -> Value:
        left, right = self._paired(other)
        return left._emit(f"{operation} {left}, {right.name}")

    def _emit(self, text: str) -> Value:
        return self.builder.value(text, self.type, self.lanes)


def where(condition: Value, chosen: Number, otherwise: Number) -> Value:
    """Choose by lane. At least one of the choices must be a Value, to give the type."""
    model = next(choice for choice in (chosen, otherwise) if isinstance(choice, Value)).spread(condition.lanes)
    text = f"select {condition}, {model.like(chosen)}, {model.like(otherwise)}"
    return condition.builder.value(text, model.type, model.lanes)


def concatenate(vectors: Sequence[Value]) -> Value:
    """Join a power of two of equal vectors."""
    if len(vectors) == 1:
        return vectors[0]
    first, second = concatenate(vectors[: len(vectors) // 2]), concatenate(vectors[len(vectors) // 2 :])
    return first.shuffle(range(2 * first.lanes), second)


class Variable:
    """A value that differs by the path taken."""

    def __init__(self, initial: Value) -> None:
        self._model, self._slot = initial, initial.builder.stack_slot(initial)
        self.set(initial)

    def get(self) -> Value:
        model = self._model
        return model.builder.value(f"load {model.type.text(model.lanes)}, ptr {self._slot}", model.type, model.lanes)

    def set(self, value: Number) -> None:
        self._model.builder.emit(f"store {self._model.like(value)}, ptr {self._slot}")


class Builder:
    """The body of one function, whose arguments and result are 64-bit integers."""

    def __init__(self, argument_count: int) -> None:
        self.arguments = [Value(self, f"%argument{index}", U64) for index in range(argument_count)]
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._names = 0

    def function(self, name: str, attributes: str = "") -> str:
        body = "\n".join([*self._slots, *self._lines, "unreachable"])
        return f"define i64 @{name}({', '.join(map(str, self.arguments))}) nounwind {attributes} {{\n{body}\n}}\n"

    def emit(self, text: str) -> None:
        self._lines.append(text)

    def value(self, text: str, element: Type, lanes: int = 0) -> Value:
        name = self.new_name()
        self.emit(f"{name} = {text}")
        return Value(self, name, element, lanes)

    def new_name(self) -> str:
        """A name for a value or a label."""
        self._names += 1
        return f"%n{self._names}"

    def stack_slot(self, model: Value) -> str:
        name = self.new_name()
        self._slots.append(f"{name} = alloca {model.type.text(model.lanes)}")
        return name

    def constant(self, number: float, element: Type = U64, lanes: int = 0) -> Value:
        if element.kind == "f":
            packing = _FLOAT_PACKING[element.bits]
            (rounded,) = struct.unpack(packing, struct.pack(packing, number))
            text = "0x" + struct.pack(">d", rounded).hex()
        else:
            text = str(int(number) % (1 << element.bits))
        return Value(self, f"splat ({element.text()} {text})" if lanes else text, element, lanes)

    def vector(self, numbers: Sequence[int], element: Type = U32) -> Value:
        text = ", ".join(f"{element.text()} {number}" for number in numbers)
        return Value(self, f"<{text}>", element, len(numbers))

    def pointer(self, address: Value) -> str:
        return "ptr " + self.value(f"inttoptr {address} to ptr", U64).name

    def load(self, address: Value, element: Type = U64, lanes: int = 0, *, volatile: bool = False) -> Value:
        """LLVM neither merges, repeats nor forwards to a volatile load."""
        text = f"load {'volatile ' * volatile}{element.text(lanes)}, {self.pointer(address)}, align 1"
        return self.value(text, element, lanes)

    def store(self, address: Value, value: Value, *, volatile: bool = False) -> None:
        self.emit(f"store {'volatile ' * volatile}{value}, {self.pointer(address)}, align 1")

    def copy(self, destination: Value, source: Value, size: Number) -> None:
        pointers = f"{self.pointer(destination)}, {self.pointer(source)}"
        self.emit(f"call void @llvm.memcpy({pointers}, {source.like(size)}, i1 false)")

    def call(self, function: Value, *arguments: Number, tail: bool = False) -> Value:
        callee = self.pointer(function).removeprefix("ptr ")
        texts = ", ".join(str(function.like(argument)) for argument in arguments)
        return self.value(f"{'musttail ' * tail}call i64 {callee}({texts})", U64)

    # Control flow. After a jump or a return a new, unreachable block is open, so anything may follow.

    def place(self, label: str) -> None:
        self.emit(f"br label {label}\n{label[1:]}:")

    def jump(self, label: str) -> None:
        self.emit(f"br label {label}\n{self.new_name()[1:]}:")

    def jump_if(self, condition: Value, label: str, *, rarely: bool = False) -> None:
        following = self.new_name()
        weights = ', !prof !{!"branch_weights", i32 1, i32 1000}' * rarely
        self.emit(f"br {condition}, label {label}, label {following}{weights}\n{following[1:]}:")

    def leave(self, result: Value | int) -> None:
        self.emit(f"ret {result if isinstance(result, Value) else self.constant(result)}\n{self.new_name()[1:]}:")

    @contextmanager
    def when(self, condition: Value, *, rarely: bool = False) -> Iterator[None]:
        body, end = self.new_name(), self.new_name()
        self.jump_if(condition, body, rarely=rarely)
        self.emit(f"br label {end}\n{body[1:]}:")
        yield
        self.place(end)

    @contextmanager
    def loop(self) -> Iterator[str]:
        """Repeat the body until it jumps to the label that this yields."""
        head, end = self.new_name(), self.new_name()
        self.place(head)
        yield end
        self.emit(f"br label {head}\n{end[1:]}:")

    @contextmanager
    def count(self, limit: Value) -> Iterator[Value]:
        counter = Variable(limit.like(0))
        with self.loop() as done:
            index = counter.get()
            self.jump_if(index >= limit, done)
            yield index
            counter.set(index + 1)

    @contextmanager
    def each_bit(self, mask: Value) -> Iterator[Value]:
        """Run the body for the position of each set bit, lowest first."""
        remaining = Variable(mask)
        with self.loop() as done:
            bits = remaining.get()
            self.jump_if(bits.eq(0), done)
            remaining.set(bits & bits - 1)
            yield bits.intrinsic("cttz", flags=", i1 false").to(U64)
