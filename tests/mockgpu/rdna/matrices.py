"""Matrices as the registers of a wave: arrays of words, with a row for each lane."""

import itertools

import ml_dtypes
import numpy as np

from baregpu.mockgpu.rdna.matrix_ops import RDNA3, width

DTYPES = {
    **{"f64": np.float64, "f32": np.float32, "xf32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16},
    **{"i32": np.int32, "i8": np.int8, "iu8": np.int8, "iu4": np.int8},
    **{"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2},
    **{"fp8_fnuz": ml_dtypes.float8_e4m3fnuz, "bf8_fnuz": ml_dtypes.float8_e5m2fnuz},
}
UNUSED_HALF = 7


def factor_registers(opcode, lanes, matrix, kind):
    """Of A, or of B transposed, indexed by block, row and k."""
    groups = lanes // opcode.size
    elements = np.zeros((groups, opcode.size, max(opcode.input_elements(lanes), 32 // width(kind))), DTYPES[kind])
    for k in range(opcode.depth):
        element, group = opcode.input_place(k, lanes)
        elements[group : groups if opcode.layout == RDNA3 else group + opcode.blocks, :, element] = matrix[..., k]
    if kind == "iu4":
        elements = elements[..., ::2] & 15 | elements[..., 1::2] << 4
    return elements.reshape(lanes, -1).view(np.uint32)


def _rows(opcode, lanes):
    for element, group in itertools.product(range(opcode.result_elements(lanes)), range(lanes // opcode.size)):
        block, row = opcode.result_row(element, group, lanes)
        yield element, group, block % opcode.blocks, row


def result_registers(opcode, lanes, matrix, high=False):
    shape = (
        lanes // opcode.size,
        opcode.size,
        opcode.result_elements(lanes),
        opcode.result_stride // width(opcode.result),
    )
    elements = np.full(shape, UNUSED_HALF, DTYPES[opcode.result])
    for element, group, block, row in _rows(opcode, lanes):
        elements[group, :, element, int(high)] = matrix[block, row]
    return elements.reshape(lanes, -1).view(np.uint32)


def result_of(opcode, lanes, registers, high=False):
    shape = (lanes // opcode.size, opcode.size, opcode.result_elements(lanes), -1)
    elements = registers.view(DTYPES[opcode.result]).reshape(shape).astype(float)
    assert (np.delete(elements, int(high), -1) == UNUSED_HALF).all()
    matrix = np.full((opcode.blocks, opcode.size, opcode.size), np.nan)
    for element, group, block, row in _rows(opcode, lanes):
        matrix[block, row] = elements[group, :, element, int(high)]
    return matrix
