"""Textures, UAVs and uniform buffers."""

import numpy as np
import pytest

from baregpu.mockgpu.engine.errors import IllegalInstruction
from baregpu.mockgpu.ir3.launch import Image, Sampler, UniformBuffer
from tests.mockgpu.ir3.harness import LANE, words

f32 = np.float32
X, Y = np.arange(64) % 8 - 2, np.arange(64) // 8 - 2
INSIDE = (X >= 0) & (X < 4) & (Y >= 0) & (Y < 3)
TEXELS = np.arange(1, 1 + 3 * 6 * 4).reshape(3, 6, 4)  # Rows are longer than the image is wide.
READ = "DST=r3.x SRC1=r2.x WRMASK=15 TYPE=f32 FULL=1"


def image_of(machine, data, name="32_32_32_32_FLOAT", **changes):
    return Image(machine.map(data), name, 4, 3, data.strides[0])._replace(**changes)


@pytest.mark.parametrize(
    ("name", "dtype", "scale"),
    [("32_32_32_32_FLOAT", f32, 1), ("16_16_16_16_FLOAT", np.float16, 1), ("8_8_8_8_UNORM", np.uint8, 255)],
)
def test_isam_reads_zeros_outside(machine, name, dtype, scale):
    result = machine.lanes(f"isam {READ}", X, Y, textures=(image_of(machine, TEXELS.astype(dtype), name),))
    np.testing.assert_array_equal(result.view(f32), INSIDE * f32(TEXELS[Y % 3, X % 4].T) / f32(scale))


def test_swizzles_masks_and_half_results(machine):
    image = image_of(machine, TEXELS[..., :2].astype(f32), "32_32_FLOAT", swizzle="yx0w")
    result = machine.lanes("isam DST=hr6.x SRC1=r2.x WRMASK=9 TYPE=f16 FULL=1", 1, 0, textures=(image,))
    assert result[:2, 0].copy().view(np.float16).tolist() == [6, 0, 0, 1]


@pytest.mark.parametrize(
    ("wrap", "mode"), [("CLAMP_TO_BORDER", "constant"), ("REPEAT", "wrap"), ("MIRROR_REPEAT", "symmetric")]
)
def test_sam_wraps(machine, wrap, mode):
    sampler = Sampler((wrap, "CLAMP_TO_EDGE"), normalized=True, border=(words(f32(-1)).item(),) * 4)
    textures = (image_of(machine, f32(TEXELS)),)
    result = machine.lanes(f"sam {READ}", f32(X + 0.5) / 4, f32(Y + 0.5) / 3, textures=textures, samplers=(sampler,))
    padded = np.pad(TEXELS[:, :4, 0], ((0, 0), (2, 2)), mode, **{"constant_values": -1} if mode == "constant" else {})
    np.testing.assert_array_equal(result[0].view(f32), padded[Y.clip(0, 2), X + 2])


def test_sam_filters(machine):
    state = {"textures": (image_of(machine, f32(TEXELS[..., 0]), "32_FLOAT"),), "samplers": (Sampler(linear=True),)}
    assert machine.lanes(f"sam {READ}", f32(0.75), f32(1), **state)[0, 0].view(f32) == 1 + 4 * 0.25 + 24 * 0.5


def test_a_register_picks_the_texture(machine):
    textures = (*(image_of(machine, f32(TEXELS * n)) for n in (1, 2)), "it is tiled")
    text = f"isam {READ} S2EN_BINDLESS=1 DESC_MODE=4 SRC3=hr5.x"
    np.testing.assert_array_equal(machine.lanes(text, 0, 0, LANE % 2, textures=textures)[0].view(f32), 1 + LANE % 2)
    with pytest.raises(IllegalInstruction, match="picks a descriptor"):
        machine.lanes(text, 0, 0, LANE % 3, textures=textures)
    with pytest.raises(IllegalInstruction, match="texture 2 cannot be used: it is tiled"):
        machine.lanes(f"isam {READ} TEX=2", textures=textures)


def test_sizes(machine):
    image = image_of(machine, f32(TEXELS))
    text = "getsize DST=r3.x SRC1=r3.x WRMASK=3 TYPE=u32 FULL=1; resinfo.b DST=r4.x TYPE=u32; mov.u32u32 r3.z, r4.x"
    assert machine.lanes(text, textures=(image,), uavs=(image._replace(width=9),))[:3, 0].tolist() == [4, 3, 9]


def test_typed_uavs_drop_stores_outside(machine):
    data = np.zeros((3, 6, 4), np.float16)
    access = "SRC2=r2.x D_MINUS_ONE=1 TYPED=1 TYPE_SIZE_MINUS_ONE=3 TYPE=f32"
    text = f"(rpt3)mov.u32u32 r4.x, r2.z; stib.b SRC1=r4.x {access}; ldib.b SRC1=r3.x {access}"
    result = machine.lanes(text, X, Y, f32(LANE), uavs=(image_of(machine, data, "16_16_16_16_FLOAT"),))
    np.testing.assert_array_equal(result[3].view(f32), LANE * INSIDE)
    np.testing.assert_array_equal(data[..., 1], np.pad(LANE[INSIDE].reshape(3, 4), ((0, 0), (0, 2))))


def test_untyped_uavs_check_each_element(machine):
    data = np.uint32([1, 2, 3, 4, 5])
    text = """
        ldib.b SRC1=r3.x SRC2=r2.x TYPE_SIZE_MINUS_ONE=1 TYPE=u32
        mov.u32u32 r3.w, 10; atomic.b.add SRC1=r3.z SRC2=r2.x TYPE=u32
    """
    result = machine.lanes(text, LANE, uavs=(Image(machine.map(data), "32_UINT", 4),))
    assert result[:3, 2:5].tolist() == [[3, 4, 0], [4, 0, 0], [3, 4, 0]]
    assert data.tolist() == [11, 12, 13, 14, 5]


def test_uniform_buffers(machine):
    text = """
        ldc DST=r3.x SRC1=r0.x OFFSET=1 TYPE_SIZE_MINUS_ONE=1
        mov.u16u16 a1.x, 8; ldc.k SRC1=1 SRC1_IM=1; mov.u32u32 r3.z, c2.y
    """
    result = machine.lanes(text, uniform_buffers=(UniformBuffer(machine.map(LANE.copy()), 2),))
    assert result[:3, :3].tolist() == [[1, 5, 0], [2, 6, 0], [5, 5, 5]]
