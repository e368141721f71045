"""The state that a compute dispatch starts from: the COMPUTE_* registers, decoded."""

from __future__ import annotations

from dataclasses import dataclass

DEFAULT_FLOAT_MODE = 0xF0  # Round to nearest even; keep denormals.


@dataclass(slots=True, kw_only=True)
class Launch:
    program_address: int  # COMPUTE_PGM_HI and _LO, in bytes
    grid: tuple[int, int, int]  # COMPUTE_DIM_*: workgroup ids run from `start` up to, not including, these
    block: tuple[int, int, int]  # COMPUTE_NUM_THREAD_*.NUM_THREAD_FULL
    vgprs: int  # Registers allocated to a wave: (RSRC1.VGPRS + 1) * 8 in wave32
    start: tuple[int, int, int] = (0, 0, 0)  # COMPUTE_START_*
    user_sgprs: tuple[int, ...] = ()  # The first RSRC2.USER_SGPR of COMPUTE_USER_DATA_*
    group_id_enabled: tuple[bool, bool, bool] = (True, False, False)  # RSRC2.TGID_X_EN, _Y_EN, _Z_EN
    group_info_enabled: bool = False  # RSRC2.TG_SIZE_EN
    thread_id_dimensions: int = 1  # RSRC2.TIDIG_COMP_CNT + 1
    float_mode: int = DEFAULT_FLOAT_MODE  # RSRC1.FLOAT_MODE
    ieee_mode: bool = True  # RSRC1.IEEE_MODE
    dx10_clamp: bool = True  # RSRC1.DX10_CLAMP
    lds_bytes: int = 0  # RSRC2.LDS_SIZE * 512
    scratch_address: int = 0  # COMPUTE_DISPATCH_SCRATCH_BASE_HI and _LO, in bytes
    scratch_wave_bytes: int = 0  # COMPUTE_TMPRING_SIZE.WAVESIZE * 256; 0 unless RSRC2.SCRATCH_EN
    scratch_waves: int = 0  # How many waves the scratch area has room for (COMPUTE_TMPRING_SIZE.WAVES)
    wave_size: int = 32  # 32 with COMPUTE_DISPATCH_INITIATOR.CS_W32_EN, otherwise 64
