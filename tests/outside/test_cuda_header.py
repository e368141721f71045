"""g++ and cuda.h must agree with each constant and prototype that cuda:N, its feeder and the mock of libcuda use.

Needs g++ and the wheel nvidia-cuda-runtime.
"""

import importlib.metadata
import re
import subprocess
from pathlib import Path

import pytest

from baregpu.drivers.nv.cuda import api, feeder
from baregpu.mockgpu.libcuda import constants, functions

# Two parameters agree if they are passed alike, and so do the things that they point to. A handle or a void pointer
# may stand as an integer.
PREAMBLE = """
#include <cuda.h>
#include <cstdint>
#include <type_traits>
using namespace std;

template <class Ours, class Theirs> constexpr bool agree() {
    if constexpr (is_pointer_v<Ours>) {
        using Target = remove_cv_t<remove_pointer_t<Theirs>>;
        if constexpr (!is_pointer_v<Theirs>) return false;
        else if constexpr (is_void_v<Target>) return true;
        else return agree<remove_pointer_t<Ours>, Target>();
    } else return sizeof(Ours) == sizeof(Theirs) && !is_floating_point_v<Theirs>;
}
template <class... Ours, class... Theirs> constexpr bool same(int (*)(Ours...), CUresult (*)(Theirs...)) {
    if constexpr (sizeof...(Ours) != sizeof...(Theirs)) return false;
    else return (agree<Ours, Theirs>() && ...);
}
static_assert(sizeof(CUresult) == sizeof(int));
#define TEXT(name) #name
#define SYMBOL(name) TEXT(name)
"""
LLVM_TYPES = {"i32": "int", "i64": "uint64_t", "ptr": "void **"}


def complaints(assertions, folder):
    wheel = importlib.metadata.distribution("nvidia-cuda-runtime")
    (header,) = (file.locate() for file in wheel.files if file.name == "cuda.h")
    source = folder / "check.cpp"
    source.write_text(PREAMBLE + "".join(f'static_assert({text}, "{name}");\n' for name, text in assertions))
    command = ["g++", "-std=c++17", "-fsyntax-only", "-I", Path(header).parent, source]
    result = subprocess.run(command, capture_output=True, text=True)
    return [line for line in result.stderr.splitlines() if "error" in line] if result.returncode else []


def prototype_assertions(prototypes):
    """Each symbol must also be the one that cuda.h picks today for the function's plain name."""
    for name, parameters in prototypes.items():
        yield name, f"same((int (*)({parameters})) nullptr, &{name})"
        yield name, f'__builtin_strcmp(SYMBOL({re.sub(r"_v[0-9]$", "", name)}), "{name}") == 0'


def feeder_prototypes():
    declared = re.findall(r"declare i32 @(cu\w+)\((.*)\)", Path(feeder.__file__).with_suffix(".ll").read_text())
    assert {name for name, _ in declared} == set(feeder.CALLS.values())
    return {name: ", ".join(LLVM_TYPES[kind] for kind in kinds.split(", ")) for name, kinds in declared}


@pytest.mark.parametrize("side", ["driver", "feeder", "mock"])
def test_prototypes(side, tmp_path):
    prototypes = {"driver": api.PROTOTYPES, "feeder": feeder_prototypes(), "mock": functions.PROTOTYPES}[side]
    assert complaints(prototype_assertions(prototypes), tmp_path) == []


@pytest.mark.parametrize("module", [api, constants], ids=["driver", "mock"])
def test_constants(module, tmp_path):
    prefixes = {
        "Status": "",
        "Result": "CUDA_ERROR_",
        "Attribute": "CU_DEVICE_ATTRIBUTE_",
        "DeviceAttribute": "CU_DEVICE_ATTRIBUTE_",
        "FunctionAttribute": "CU_FUNC_ATTRIBUTE_",
    }
    values = {name: value for name, value in vars(module).items() if name.startswith("CU_")}
    for name, kind in vars(module).items():
        if isinstance(kind, type) and issubclass(kind, int):
            values |= {prefixes[name] + member.name: member.value for member in kind}
    assert len(values) > 15
    assert complaints([(name, f"{name} == {value}") for name, value in values.items()], tmp_path) == []


def test_the_check_catches_mistakes(tmp_path):
    wrong = {
        "cuMemAlloc_v2": "unsigned *, size_t",
        "cuStreamWriteValue64_v2": "uintptr_t, uint64_t, uint32_t, unsigned",
        "cuInit": "unsigned, unsigned",
        "cuMemFree": "uint64_t",
    }
    found = complaints(prototype_assertions(wrong), tmp_path)
    assert [line.rpartition(" ")[2] for line in found] == list(wrong)
