"""Assembly that uses a register too early is reported, and its twin with the right wait runs clean."""

import re

import numpy as np
import pytest

import baregpu as bg
from tests.outside.amd_clang import TARGETS, Build, compile_kernels, launch, own_device
from tests.outside.test_clang_corpus import KERNELS

VECTOR, LDS = "global_load_dword {}, %0, off", "ds_read_b32 {}, %2"
WORDS = {
    **{f"vector{n}": VECTOR.format(f"v{n}") for n in (20, 21)},
    **{f"lds{n}": LDS.format(f"v{n}") for n in (20, 21)},
    **{f"scalar{n}": f"s_load_dword s{n}, %1, 0" for n in (20, 21)},
    "use": "v_mov_b32 v22, v20",
    "use_scalar": "s_mov_b32 s22, s20",
    "store": "global_store_dword %0, %5, off offset:1024",
}

# `wrong|right` is the planted bug and its mending. vm, ds and km stand for each chip's waits; the last word is the one
# that the report asks for.
CASES = {
    "vector_load": ("vector20; |vm0; use", "v20", "vm0"),
    "one_too_many": ("vector20; vector21; vm2|vm1; use", "v20", "vm1"),
    "full_counter": ("vector20; .rept 9|.rept 64; vector21; .endr; use", "v20", "vm9"),
    "wrong_counter": ("vector20; ds0|vm0; use", "v20", "vm0"),
    "overwritten": ("vector20; |vm0; v_mov_b32 v20, 0", "v20", "vm0"),
    "last_of_a_range": ("global_load_dwordx2 v[20:21], %0, off; |vm0; v_mov_b32 v22, v21", "v21", "vm0"),
    "as_stored_data": ("vector20; |vm0; global_store_dword %0, v20, off offset:1024", "v20", "vm0"),
    "loaded_twice": ("vector20; lds20|vector20", "v20", "vm0"),
    "other_half": ("global_load_short_d16_hi v20, %0, off; global_store_short_d16_hi %0, v20, off offset:1024|"
                   "global_store_short %0, v20, off offset:1024", "v20", "vm0"),
    "returning_atomic": ("global_atomic_add v20, %0, %5, off RETURNING; |vm0; use", "v20", "vm0"),
    "lds_load": ("lds20; lds21; vm0|ds1; use", "v20", "ds1"),
    "lds_store_counts": ("lds20; s_nop 0|ds_write_b32 %2, %5; ds1; use", "v20", "ds0"),
    "permutation": ("ds_bpermute_b32 v20, %2, %5; |ds0; use", "v20", "ds0"),
    "scalar_load": ("scalar20; |km0; use_scalar", "s20", "km0"),
    "scalar_out_of_order": ("scalar20; scalar21; km1|km0; use_scalar", "s20", "km0"),
    "scalar_loaded_twice": ("scalar20; |km0; scalar20", "s20", "km0"),
    "scalar_overtakes_lds": ("lds20; scalar20|lds21; ds1; use", "v20", "ds0"),
    "flat_to_lds": ("flat_load_dword v20, %3; vm0; |ds0; use", "v20", "ds0"),
    "flat_to_global": ("flat_load_dword v20, %0; ds0; |vm0; use", "v20", "vm0"),
    "flat_to_both": ("flat_load_dword v20, %4; vm0; |ds0; use", "v20", "ds0"),
    "path_that_runs": ("vector20; s_cmp_eq_u32 0, 0|s_cmp_eq_u32 0, 1; s_cbranch_scc1 1f; vm0; 1:; use", "v20", "vm0"),
    "next_iteration": ("s_mov_b32 s22, 2; 1:; use; vector20; |vm0; s_sub_u32 s22, s22, 1; s_cbranch_scc0 1b",
                       "v20", "vm0"),
    "other_lanes": ("s_mov_b64 s[20:21], exec; s_mov_b64 exec, 3; vector20; s_mov_b64 exec, 6|s_mov_b64 exec, 12; use;"
                    "s_mov_b64 exec, s[20:21]", "v20", "vm0"),
    "into_a_call": ("vector20; CALL; |vm0; use; RETURN", "v20", "vm0"),
    "out_of_a_call": ("CALL; vector20; |vm0; RETURN; use", "v20", "vm0"),
    "waited_in_a_call": ("vector20; CALL; ds0|vm0; RETURN; use", "v20", "vm0"),
}  # fmt: skip
WORDS["CALL"] = """s_getpc_b64 s[20:21]; 3:; s_add_u32 s20, s20, 4f-3b; s_addc_u32 s21, s21, 0;
    s_swappc_b64 s[22:23], s[20:21]; s_branch 5f; 4:"""
WORDS["RETURN"] = "s_setpc_b64 s[22:23]; 5:"
KERNEL = """KERNEL {name}(u32 *memory) {{
  SHARED u32 near[64];
  near[THREAD] = 1;
  u32 *own = memory + THREAD, *flat = near + THREAD;
  asm volatile("{text}" :: "v"(own), "s"(memory), "v"((u32)(u64)flat), "v"(flat), "v"(THREAD & 1 ? flat : own), "v"(7)
               : "v20", "v21", "v22", "s20", "s21", "s22", "s23", "scc", "memory");
}}
"""


def spelt(word, chip):
    if not (found := re.fullmatch(r"(vm|ds|km)(\d)", word)):
        return WORDS.get(word, word).replace(
            "RETURNING", {"gfx1201": "th:TH_ATOMIC_RETURN", "gfx942": "sc0"}.get(chip, "glc")
        )
    counter, limit = found.groups()
    if chip == "gfx1201":
        return f"s_wait_{counter.replace('vm', 'load')}cnt {limit}"
    return f"s_waitcnt {'vm' if counter == 'vm' else 'lgkm'}cnt({limit})"


def kernel(name, text, chip, mended):
    words = [word.split("|")[-mended].strip() for word in f"vm0; ds0; km0; {text}; vm0; ds0; km0".split(";")]
    lines = re.split(r";\s*", ";".join(spelt(word, chip) for word in words))
    return KERNEL.format(name=f"{name}_{int(mended)}", text="\\n".join(lines))


def image_of(target, cases):
    kernels = [kernel(name, text, target[0], mended) for name, (text, *_) in cases.items() for mended in (False, True)]
    return compile_kernels((KERNELS / "prelude.h").read_text() + "".join(kernels), Build(*target))


@pytest.fixture(scope="module", params=TARGETS, ids=lambda target: f"{target[0]}-wave{target[1]}")
def target(request):
    return request.param


@pytest.fixture(scope="module")
def device(target):
    with own_device(target[0], "sanitize") as device:
        yield device


@pytest.mark.parametrize("name", CASES)
def test_planted_bug_and_mended_twin(device, target, name):
    _, register, wait = CASES[name]
    image, memory = image_of(target, CASES), np.zeros(512, np.uint32)
    report = (
        rf"missing wait.*{name}_0.* at 0x.*workgroup \(0, 0, 0\), wave \d, lane \d+, uses {register} while \w+ at 0x"
    )
    with pytest.raises(bg.SanitizerError, match=report + f".*{re.escape(spelt(wait, target[0]))}"):
        launch(device, image, f"{name}_0", memory)
    launch(device, image, f"{name}_1", memory)


@pytest.mark.parametrize(
    ("text", "reported_on"),
    [
        ("vector20; store; vm1; use", ("gfx1100", "gfx1201")),  # Only CDNA counts stores with loads.
        ("flat_load_dword v20, %0; flat_load_dword v21, %0; vm1; use", ("gfx942",)),  # Its flat loads keep no order.
        ("scalar20; ds0; use_scalar", ("gfx1201",)),  # Only RDNA4 counts scalar loads apart from LDS.
    ],
)
def test_what_differs_between_chips(device, target, text, reported_on):
    arguments = (device, image_of(target, {"differs": (text,)}), "differs_0", np.zeros(512, np.uint32))
    if target[0] in reported_on:
        with pytest.raises(bg.SanitizerError, match="missing wait"):
            launch(*arguments)
    else:
        launch(*arguments)


def test_nothing_is_checked_without_sanitize(target):
    with own_device(target[0]) as device:
        launch(device, image_of(target, CASES), "as_stored_data_0", memory := np.arange(512, dtype=np.uint32))
    assert memory[256:320].tolist() == list(range(64))
