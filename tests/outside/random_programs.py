"""Seeded random C programs without undefined behaviour, as OpenCL C, HIP, CUDA and host code.

The program of seed N is the kernel `randomN(u64 *out, const u64 *in)`, for GROUPS workgroups of BLOCK threads. It runs
in phases, between which threads pass values through shared memory and atomics. Floats agree bit for bit if the compiler
contracts nothing, keeps denormals and rounds division correctly: FLAGS says so to clang.
"""

import ctypes
import random
import subprocess
import tempfile
from pathlib import Path

import numpy as np

BLOCK, GROUPS, PHASES = 64, 2, 2
THREADS = BLOCK * GROUPS
INPUT_WORDS = 256
ARRAY = 8
UNSIGNED, SIGNED, FLOATS = ("u8", "u16", "u32", "u64"), ("i8", "i16", "i32", "i64"), ("float", "double")
VARIABLES = ("u8", "u16", "u32", "u32", "u64", "i8", "i16", "i32", "i64", "float", "float", "double")
OUTPUT_WORDS = PHASES * len(VARIABLES)
"""Of each thread: every variable at the end of every phase."""
EDGES = (0, 1, 2, 7, 31, 32, 63, 127, 128, 255, 0x7FFF, 0x8000, 0xFFFF, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1)

FLAGS = {
    "opencl": ["-ffp-contract=off", "-cl-fp32-correctly-rounded-divide-sqrt"],
    **{dialect: ["-ffp-contract=off"] for dialect in ("hip", "cuda", "clang-cuda", "host")},
}
_WITHOUT_HEADERS = {
    "FUNCTION": "static __attribute__((device))",
    "KERNEL": 'extern "C" __attribute__((global))',
    "SHARED": "__attribute__((shared))",
    "ADD(p, x)": "__atomic_fetch_add(p, x, __ATOMIC_RELAXED)",
}
_AMD = {
    "THREAD": "__builtin_amdgcn_workitem_id_x()",
    "GROUP": "__builtin_amdgcn_workgroup_id_x()",
    "BARRIER": '__builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); __builtin_amdgcn_s_barrier(); '
    '__builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup")',
}
MACROS = {
    "host": {"FUNCTION": "static", "ADD(p, x)": "(*(p) += (x))"},
    "opencl": _WITHOUT_HEADERS
    | _AMD
    | {"FUNCTION": "static", "KERNEL": "kernel", "SHARED": "local", "GLOBAL": "global"},
    "hip": _WITHOUT_HEADERS | _AMD,
    "clang-cuda": _WITHOUT_HEADERS
    | {"THREAD": "__nvvm_read_ptx_sreg_tid_x()", "GROUP": "__nvvm_read_ptx_sreg_ctaid_x()"}
    | {"BARRIER": "__syncthreads()"},
    "cuda": {"FUNCTION": "static __device__", "KERNEL": 'extern "C" __global__', "SHARED": "__shared__"}
    | {"THREAD": "threadIdx.x", "GROUP": "blockIdx.x", "BARRIER": "__syncthreads()", "ADD(p, x)": "atomicAdd(p, x)"},
}
PRELUDE = """
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long u64;
typedef signed char i8; typedef short i16; typedef int i32; typedef long i64;
typedef struct { u32 a; u16 b; u64 c; } Record;
#define CALLED FUNCTION __attribute__((noinline))
FUNCTION float tame_float(float x) { return x > -1e9f && x < 1e9f ? x : 1.5f; }
FUNCTION double tame_double(double x) { return x > -1e9 && x < 1e9 ? x : 1.5; }
FUNCTION u64 bits_of(double x) { union { double d; u64 u; } both; both.d = x; return both.u; }
FUNCTION u32 divide_u32(u32 a, u32 b) { return b ? a / b + a % b * 3 : a; }
FUNCTION u64 divide_u64(u64 a, u64 b) { return b ? a / b + a % b * 3 : a; }
FUNCTION u32 divide_i32(i32 a, i32 b) { return b && b != -1 ? (u32)(a / b) + (u32)(a % b) * 3 : (u32)a; }
FUNCTION u64 divide_i64(i64 a, i64 b) { return b && b != -1 ? (u64)(a / b) + (u64)(a % b) * 3 : (u64)a; }
"""


def source(seeds, dialect, *, recursion=False):
    """One file with a kernel for each seed. `recursion` adds function pointers too; OpenCL allows neither."""
    macros = "".join(f"#define {name} {text}\n" for name, text in ({"GLOBAL": ""} | MACROS[dialect]).items())
    entry = _host_entry if dialect == "host" else _kernel
    return macros + PRELUDE + "".join(_Writer(seed, recursion).functions() + entry(seed) for seed in seeds)


def inputs(seed):
    choose = random.Random(seed)
    words = [choose.choice([choose.choice(EDGES), *[choose.getrandbits(64)] * 3]) for _ in range(INPUT_WORDS)]
    return np.array(words, np.uint64)


def expected(seeds, *, recursion=False):
    """For each seed, what the host computes: OUTPUT_WORDS for each thread. Undefined behaviour would trap."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "programs.so"
        checks = ["-fsanitize=undefined", "-fsanitize-trap=undefined"]
        command = ["clang-19", "-xc", "-", "-w", "-shared", "-fPIC", *checks, *FLAGS["host"], "-o", path]
        subprocess.run(command, input=source(seeds, "host", recursion=recursion), text=True, check=True)
        library = ctypes.CDLL(str(path))
    results = {seed: np.zeros((THREADS, OUTPUT_WORDS), np.uint64) for seed in seeds}
    for seed, out in results.items():
        given = inputs(seed)
        library[f"random{seed}"](ctypes.c_void_p(out.ctypes.data), ctypes.c_void_p(given.ctypes.data))
    return results


def _phase(seed, number, carry):
    place = f"out + (group * {BLOCK} + t) * {OUTPUT_WORDS} + {number * len(VARIABLES)}"
    return f"passed[t] = phase{seed}_{number}({carry}, group * {BLOCK} + t, in, {place});"


def _exchange(seed):
    return f"passed[(t * {2 * seed % BLOCK + 1} + 5) % {BLOCK}] + sums[t % 4]"


def _kernel(seed):
    phases = f"BARRIER; carry = {_exchange(seed)}; BARRIER;\n".join(
        f"{_phase(seed, number, 'carry')} ADD(&sums[passed[t] % 4], (u32)passed[t]);\n" for number in range(PHASES)
    )
    return f"""KERNEL void random{seed}(GLOBAL u64 *out, GLOBAL const u64 *in) {{
SHARED u64 passed[{BLOCK}]; SHARED u32 sums[4]; u32 t = THREAD, group = GROUP; u64 carry = t;
if (t < 4) sums[t] = 0;
BARRIER;
{phases}}}
"""


def _host_entry(seed):
    each = f"for (u32 t = 0; t < {BLOCK}; t++)"
    phases = f"{each} carry[t] = {_exchange(seed)};\n".join(
        f"{each} {{ {_phase(seed, number, 'carry[t]')} ADD(&sums[passed[t] % 4], (u32)passed[t]); }}\n"
        for number in range(PHASES)
    )
    return f"""void random{seed}(u64 *out, const u64 *in) {{ for (u32 group = 0; group < {GROUPS}; group++) {{
u64 passed[{BLOCK}], carry[{BLOCK}]; u32 sums[4] = {{0}};
{each} carry[t] = t;
{phases}}} }}
"""


class _Writer:
    """Expressions have no side effects, so their order cannot matter. Floats stay finite and below 1e9."""

    def __init__(self, seed, recursion):
        self.seed, self.recursion, self.random = seed, recursion, random.Random(seed)
        self.pick, self.helpers, self.counters = self.random.choice, [], 0
        self.variables = [(kind, f"v{number}") for number, kind in enumerate(VARIABLES)]

    def functions(self):
        text = ""
        for number in range(2):
            name, body = f"helper{self.seed}_{number}", self.body("given.c + given.b", "given.a", 3)
            result = f"Record r; r.a = {self.value('u32', 2)}; r.b = {self.value('u16', 1)}; r.c = {self.digest()};"
            text += f"CALLED Record {name}(Record given, u32 *cell, GLOBAL const u64 *in) {{\n"
            text += f"{body}{result} *cell += r.a; return r; }}\n"
            self.helpers.append(name)
        mix = f"u32 kept[2] = {{x, x * {self.random.getrandbits(16)}u}};"
        calls = f"tree{self.seed}(n - 1, x + 3) * 5 + kept[x & 1] + (x & 2 ? tree{self.seed}(n / 2, x >> 1) : 0)"
        if self.recursion:
            text += f"CALLED u32 tree{self.seed}(u32 n, u32 x) {{ {mix} return n ? {calls} : x; }}\n"
        for number in range(PHASES):
            stores = " ".join(f"out[{index}] = {self.bits(*each)};" for index, each in enumerate(self.variables))
            text += f"FUNCTION u64 phase{self.seed}_{number}(u64 carry, u32 t, GLOBAL const u64 *in, GLOBAL u64 *out)"
            text += f" {{\n{self.body('carry', 't', 8, calls=True)}{stores}\nreturn {self.digest()}; }}\n"
        return text

    def bits(self, kind, name):
        return f"bits_of({name})" if kind in FLOATS else f"(u64){name}"

    def digest(self):
        return " + ".join(f"{self.bits(*each)} * {2 * index + 1}" for index, each in enumerate(self.variables))

    def body(self, carry, index, statements, *, calls=False):
        text, self.may_call = "", calls
        for number, (kind, name) in enumerate(self.variables):
            word = f"(in[({index} * {2 * number + 1} + {number}) % {INPUT_WORDS}] ^ {carry if number % 2 else 0})"
            text += f"{kind} {name} = {f'({kind})(i16){word} / 16' if kind in FLOATS else f'({kind}){word}'};\n"
        text += f"u32 array[{ARRAY}]; for (u32 i = 0; i < {ARRAY}; i++) array[i] = v2 * i + v1;\n"
        return text + self.block(statements, 3, in_loop=False)

    def block(self, count, depth, *, in_loop):
        return "".join(self.statement(depth, in_loop) + "\n" for _ in range(count))

    def statement(self, depth, in_loop):
        def inner(in_loop=in_loop):
            return f"{{\n{self.block(self.random.randint(1, 3), depth - 1, in_loop=in_loop)}}}"

        forms = ["assign"] * 5 + ["store"] + ["if", "if", "for", "do", "switch"] * (depth > 0)
        form = self.pick(forms + ["leave"] * in_loop + ["call"] * self.may_call)
        self.counters += 1
        counter = f"i{self.counters}_"
        if form == "assign":
            kind, name = self.pick(self.variables)
            return f"{name} = {self.value(kind, 3)};"
        if form == "store":
            return f"array[{self.value('u32', 1)} % {ARRAY}] = {self.value('u32', 2)};"
        if form == "if":
            return f"if ({self.condition(2)}) {inner()}" + self.pick(["", f" else {inner()}"])
        if form == "for":
            return f"for (u32 {counter} = {self.value('u32', 1)} % 5; {counter} < 5; {counter}++) {inner(True)}"
        if form == "do":
            return f"{{ u32 {counter} = 0; do {inner(True)} while (++{counter} < 4 && {self.condition(1)}); }}"
        if form == "switch":
            cases = "".join(f"case {case}: {inner()} {self.pick(['break;', 'break;', ''])}\n" for case in range(4))
            return f"switch ({self.value('u32', 1)} % 5) {{\n{cases}}}"
        if form == "leave":
            return f"if ({self.condition(1)}) {self.pick(['break', 'continue'])};"
        return self.call()

    def call(self):
        callee, extra = self.pick(self.helpers), ""
        if self.recursion:
            callee = self.pick([callee, f"({self.condition(1)} ? {' : '.join(self.helpers)})"])
            extra = f"v3 += tree{self.seed}(v2 % 5, v3);"
        fields = f"r.a = {self.value('u32', 1)}; r.b = v1; r.c = {self.value('u64', 1)};"
        return (
            f"{{ Record r; {fields} r = {callee}(r, &array[v0 % {ARRAY}], in); v2 ^= r.a + r.b; v4 += r.c; {extra} }}"
        )

    def condition(self, depth):
        if depth > 1 and self.random.random() < 0.3:
            return f"({self.condition(depth - 1)} {self.pick(['&&', '||'])} {self.condition(depth - 1)})"
        kind = self.pick(VARIABLES)
        return f"({self.value(kind, depth - 1)} {self.pick(['<', '<=', '>', '>=', '!='])} {self.value(kind, 0)})"

    def value(self, kind, depth):
        if depth <= 0:
            if self.random.random() < 0.8:
                return self.pick([name for own, name in self.variables if own == kind])
            return f"(({kind}){self.random.randint(-99, 99) / 8 if kind in FLOATS else f'{self.pick(EDGES)}ul'})"
        if self.random.random() < 0.1:
            return f"({self.condition(depth)} ? {self.value(kind, depth - 1)} : {self.value(kind, depth - 1)})"
        return self.real(kind, depth) if kind in FLOATS else f"(({kind})({self.integer(kind, depth)}))"

    def real(self, kind, depth):
        a, b = self.value(kind, depth - 1), self.value(kind, depth - 2)
        other = self.value(self.pick(VARIABLES), depth - 1)
        forms = [f"{a} + {b}", f"{a} - {b}", f"{a} * {b}", f"{a} / {b}", f"-{a}", f"({kind}){other}"]
        return f"tame_{kind}({self.pick(forms)})"

    def integer(self, kind, depth):
        bits = 64 if kind.endswith("64") else 32
        own = self.value(kind, depth - 1)
        other = self.value(self.pick([kind, self.pick(UNSIGNED + SIGNED)]), depth - self.pick([1, 2]))
        a, b, count = f"(u{bits}){own}", f"(u{bits}){other}", self.random.randrange(1, bits)
        forms = [f"{a} {operator} {b}" for operator in "+-*&|^+-*"]
        forms += [f"{a} << ({b} & {bits - 1})", f"{own} >> ({b} & {bits - 1})", f"{a} << {count}", f"{own} >> {count}"]
        forms += [f"~{a}", other, f"divide_{kind[0]}{bits}({own}, {other})", f"{own} / {count + 1}", f"{own} % {count}"]
        forms += [f"(u64){a} * {b} >> 32", f"{a} >> {count} & {(1 << self.random.randrange(1, 20)) - 1}"]
        forms += [f"array[{b} % {ARRAY}]", f"in[{b} % {INPUT_WORDS}]", f"((GLOBAL const u8 *)in)[{b} % {INPUT_WORDS}]"]
        forms += [f"(i{bits}){self.value(self.pick(FLOATS), depth - 1)}", self.condition(depth - 1)]
        name = self.value(kind, 0)
        forms += [f"(u{bits}){name} << {count} | (u{bits}){name} >> {bits - count}", f"{name} < v7 ? {name} : v7"]
        return self.pick(forms)
