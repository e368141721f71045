"""What NVIDIA's GPUs read: the methods of channels, copy and compute engines, and launch descriptors."""

from tools.autogen.ranges import Methods, Qmd, Words
from tools.autogen.records import Records
from tools.autogen.tables import Constants
from tools.autogen.target import Part, Target
from tools.autogen.targets.packages import MESA

HEADERS = "src/nouveau/headers"
HOST_METHODS = (
    r"SET_OBJECT|ILLEGAL|NOP|SEMAPHORE[A-D]|NON_STALL_INTERRUPT|FB_FLUSH|MEM_OP_[A-D]|SET_REFERENCE|SEM_\w+|WFI|YIELD"
)
COPY_METHODS = r"NOP|SET_SEMAPHORE_\w+|LAUNCH_DMA|OFFSET_\w+|PITCH_\w+|LINE_\w+|SET_REMAP_\w+|SET_(SRC|DST)_PHYS_MODE"
COMPUTE_METHODS = (
    r"SET_OBJECT|NO_OPERATION|WAIT_FOR_IDLE|SEND_\w*PCAS\w+|SET_SHADER_(LOCAL|SHARED)_MEMORY\w+|INVALIDATE_\w+"
    r"|SET_REPORT_SEMAPHORE_\w+|REPORT_SEMAPHORE_\w+|SET_\w*QMD\w+|SET_CWD_\w+|SET_SPA_VERSION|SET_SHADER_EXCEPTIONS"
    r"|LINE_\w+|OFFSET_OUT\w*|PITCH_OUT|LAUNCH_DMA|LOAD_INLINE_DATA|SET_SHADER_CACHE_CONTROL|PM_TRIGGER"
)
INDEXED_QMD_FIELDS = {"CONSTANT_BUFFER_": 8, "RELEASE_": 3, "DEPENDENT_QMD_": 2}


def _target(summary: str, header: str, *parts: Part) -> Target:
    return Target(
        summary,
        MESA,
        (f"{HEADERS}/nvidia/classes/cl{header}.h",),
        parts,
        include=(HEADERS, f"{HEADERS}/nvidia"),
        prelude='#include "nvtypes.h"\n#define MW(range) range\n',
    )


def _host(number: str, *more: Part) -> Target:
    prefix = f"NV{number.upper()}_"
    parts: tuple[Part, ...] = (Methods(prefix, HOST_METHODS), Words("GP_ENTRY0 GP_ENTRY1", prefix), *more)
    userd = Records(f"Nv{number}Control", aliases=True)
    return _target(f"Channel class {number}: methods, GPFIFO entries and USERD.", number, *parts, userd)


def _engine(kind: str, number: str, methods: str) -> Target:
    name = Constants(r"[A-Z]+_(COMPUTE|DMA_COPY)_[AB]")
    return _target(f"The methods of {kind} class {number}.", number, name, Methods(f"NV{number.upper()}_", methods))


def _qmd(version: int, number: str) -> Target:
    qmd = Qmd(f"NV{number.upper()}_QMDV0{version}_00_", INDEXED_QMD_FIELDS)
    return _target(f"The launch descriptor (QMD), version {version}.0.", f"{number}qmd", qmd)


METHOD_HEADER = Words("DMA", "NVC56F_", r"METHOD_(?:ADDRESS|SUBCHANNEL|COUNT)|IMMD_DATA|SEC_OP|TERT_OP")

TARGETS = {
    "nv_c56f": _host("c56f", METHOD_HEADER),
    **{f"nv_{number}": _host(number) for number in ("c86f", "c96f", "ca6f")},
    **{f"nv_{number}": _engine("copy", number, COPY_METHODS) for number in ("c7b5", "c8b5", "cab5")},
    **{f"nv_{number}": _engine("compute", number, COMPUTE_METHODS) for number in ("c7c0", "c9c0", "cbc0", "cec0")},
    "nv_qmd3": _qmd(3, "c7c0"),
    "nv_qmd4": _qmd(4, "cbc0"),
    "nv_qmd5": _qmd(5, "cec0"),
}
