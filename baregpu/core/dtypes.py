"""Element types."""

import importlib
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

E4M3_GREATEST = 448.0
"""That format has no infinity."""


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class DType:
    name: str
    kind: Literal["bool", "int", "uint", "float"]
    itemsize: int
    fraction_bits: int = 0
    """Of a float: those that are stored."""

    @property
    def bits(self) -> int:
        return 8 * self.itemsize

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_narrow(self) -> bool:
        """Such values are stored in 8 or 16 bits, and computed with in float32."""
        return self.kind == "float" and self.itemsize < 4

    @property
    def bias(self) -> int:
        """Of a float's exponent."""
        return (1 << self.bits - self.fraction_bits - 2) - 1

    @property
    def limits(self) -> tuple[int | float, int | float]:
        """The least and the greatest value."""
        if self.kind == "float":
            return (-E4M3_GREATEST, E4M3_GREATEST) if self is float8_e4m3fn else (-np.inf, np.inf)
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bits) - 1

    @property
    def numpy(self) -> np.dtype[Any]:
        if self.is_narrow and self is not float16:
            # Teaches NumPy the name. It is slow to import, and most programs never need it.
            importlib.import_module("ml_dtypes")
        return np.dtype(self.name)

    def encode(self, value: bool | int | float) -> int:
        """The bit pattern nearest to `value`."""
        with np.errstate(over="ignore"):
            return int.from_bytes(np.array(float(value) if self.is_float else value, self.numpy).tobytes(), "little")

    def decode(self, bits: int) -> bool | int | float:
        value: bool | int | float = np.frombuffer(bits.to_bytes(self.itemsize, "little"), self.numpy)[0].item()
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    def __repr__(self) -> str:
        return self.name


bool_ = DType("bool", "bool", 1)
int8, int16, int32, int64 = (DType(f"int{8 * size}", "int", size) for size in (1, 2, 4, 8))
uint8, uint16, uint32, uint64 = (DType(f"uint{8 * size}", "uint", size) for size in (1, 2, 4, 8))
float8_e4m3fn = DType("float8_e4m3fn", "float", 1, 3)
float8_e5m2 = DType("float8_e5m2", "float", 1, 2)
float16 = DType("float16", "float", 2, 10)
bfloat16 = DType("bfloat16", "float", 2, 7)
float32 = DType("float32", "float", 4, 23)
float64 = DType("float64", "float", 8, 52)

DTYPES = {
    dtype.name: dtype
    for dtype in (
        *(bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64),
        *(float8_e4m3fn, float8_e5m2, float16, bfloat16, float32, float64),
    )
}


def integer(bits: int, signed: bool) -> DType:
    return DTYPES[f"{'int' if signed else 'uint'}{bits}"]


def as_dtype(spec: Any) -> DType:
    """One of ours, from itself, its name or NumPy's equivalent."""
    if isinstance(spec, DType):
        return spec
    if spec is None:
        raise TypeError("expected a dtype, not None")
    name = spec if isinstance(spec, str) else np.dtype(spec).name
    if name not in DTYPES:
        raise TypeError(f"unsupported dtype {name!r}; choose from {', '.join(DTYPES)}")
    return DTYPES[name]
