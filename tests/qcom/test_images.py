import random
from dataclasses import replace

import msgpack
import numpy as np
import pytest

import baregpu as bg
from baregpu.autogen import ir3
from baregpu.core.adreno_image import MAGIC, AdrenoKernel, Texture, pack_image, unpack_image
from baregpu.core.image import ArgKind, ArgSlot, Signature

END, BARRIER = (ir3.INSTRUCTIONS[name].encode().to_bytes(8, "little") for name in ("end", "bar"))
SIGNATURE = Signature("k", (ArgSlot(0, 8, ArgKind.READ), ArgSlot(8, 4, ArgKind.VALUE)))
TEXTURE = Texture(4, 16, 2, 256)
KERNEL = AdrenoKernel(signature=SIGNATURE, code=END, constants=b"", full_vectors=1, textures=((0, TEXTURE),))


def load(device, **changes):
    return device.load(pack_image("a630", [replace(KERNEL, **changes)]), "k")


def signed(**changes):
    return {"signature": replace(SIGNATURE, **changes)}


def textured(argument=0, **changes):
    return {"textures": ((argument, replace(TEXTURE, **changes)),)}


def test_an_image_written_as_the_manual_says(qcom):
    kernel = {"signature": {"name": "k", "args": []}, "code": END, "constants": b"", "full_vectors": 1}
    loaded = qcom.load(b"baregpu ir3 1\n" + msgpack.packb({"chip": "a630", "kernels": [kernel]}), "k")
    qcom.submit(qcom.commands().dispatch(loaded, [], (2,), (1024,))).wait(30)
    assert loaded.signature == Signature("k", ())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"code": b""}, "code must be"),
        ({"code": END[:7]}, "code must be"),
        ({"code": "end"}, "code must be"),
        ({"constants": bytes(4097)}, "at most 4096"),
        ({"full_vectors": 49}, "full_vectors"),
        ({"full_vectors": 1.0}, "full_vectors"),
        ({"half_vectors": -1}, "half_vectors"),
        ({"merged_registers": 2}, "merged_registers"),
        ({"wave_size": 96}, "wave_size"),
        ({"branch_stack": 65}, "branch_stack"),
        ({"private_bytes": 65537}, "private_bytes"),
        ({"thread_id_register": 2}, "thread_id_register must be a whole number from 0 to 1"),
        ({"thread_id_register": 0, "full_vectors": 0}, "full_vectors beside a thread_id_register"),
        ({"textures": ""}, "textures must be a list"),
        ({"textures": (TEXTURE,)}, "must be a pair"),
        ({"signature": 7}, "a signature must be a map"),
        (signed(args=({"offset": 0, "size": 8},)), "an argument lacks 'kind'"),
        (signed(args=({"offset": 0, "size": 8, "kind": "read", "align": 8},)), "unknown field 'align'"),
        (signed(args=(ArgSlot(0, 8, "pointer"),)), "kind must be one of"),
        ({"group_id_register": 0}, "group_id_register"),
        ({"textures": ((0, TEXTURE),) * 17}, "number of textures"),
        (textured(1), "no pointer"),
        (textured(2), "texture's argument"),
        (textured(channel_bytes=3), "channel_bytes"),
        (textured(height=0), "height"),
        (textured(width=16385), "width"),
        (textured(pitch=192), "pitch"),
        (textured(pitch=288), "pitch"),
        (signed(name=7), "name"),
        (signed(shared_bytes=32769), "shared_bytes"),
        (signed(max_block_threads=0), "max_block_threads"),
        (signed(required_block=(1, 1)), "three numbers"),
        (signed(required_block=(64, 64, 1)), "size of required_block"),
        (signed(args=(ArgSlot(4092, 8, ArgKind.READ),)), "offset"),
        (signed(args=(ArgSlot(0, 4, ArgKind.READ),)), "pointer must have 8"),
        (signed(args=(ArgSlot(0, 8, ArgKind.READ), ArgSlot(4, 4, ArgKind.VALUE))), "overlap"),
    ],
)
def test_a_bad_field_is_named(qcom, changes, cause):
    with pytest.raises(bg.CompileError, match=cause):
        load(qcom, **changes)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (pack_image("a640", [KERNEL]), "for 'a640', not a630"),
        (pack_image("a630", [KERNEL, KERNEL]), "same name"),
        (pack_image("a630", []), "it has none"),
        (MAGIC + msgpack.packb({"chip": "a630"}), "lacks 'kernels'"),
        (MAGIC + msgpack.packb({"chip": "a630", "kernels": [], "version": 2}), "unknown field 'version'"),
        (MAGIC + b"\x91" * 100_000, "nested too deeply"),
        (MAGIC + msgpack.packb([[0] * 4096] * 300), "more than 1048576 fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(qcom, image, cause):
    with pytest.raises(bg.CompileError, match=cause):
        qcom.load(image, "k")


def test_random_damage_is_refused_or_harmless(qcom):
    image, chance, refused = pack_image("a630", [KERNEL]), random.Random(0), 0
    assert unpack_image(image) == ("a630", [KERNEL])
    for _ in range(1500):
        damaged = bytearray(image)
        damaged[chance.randrange(len(image))] = chance.randrange(256)
        try:
            qcom.load(damaged, "k").state(0)
        except bg.CompileError:
            refused += 1
    assert 1000 < refused < 1500


@pytest.mark.parametrize(
    ("changes", "threads"),
    [({"full_vectors": 12}, 1024), ({"full_vectors": 48}, 256), ({"full_vectors": 48, "wave_size": 128}, 256),
     ({"full_vectors": 20, "half_vectors": 9}, 384), ({"branch_stack": 63}, 256),
     ({"branch_stack": 22}, 640)],
)  # fmt: skip
def test_a_workgroup_with_a_barrier_must_fit_a_shader_processor(qcom, changes, threads):
    kernel = load(qcom, **changes)
    with pytest.raises(ValueError, match=f"1 to {threads} threads"):
        qcom.commands().dispatch(kernel, [qcom.alloc(512), np.int32(0)], (1,), (threads + 1,))
    if threads < 1024:
        changes = changes | signed(required_block=(threads + 1, 1, 1))
        assert load(qcom, **changes).signature.required_block == (threads + 1, 1, 1)
        with pytest.raises(bg.CompileError, match=f"room for {threads}"):
            load(qcom, code=BARRIER + END, **changes)
