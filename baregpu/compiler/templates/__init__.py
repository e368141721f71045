"""Templates turn a fused kernel into tile IR. Each is known by the class of its schedules."""

from baregpu.compiler.templates.cpu_attention import CpuAttentionSchedule
from baregpu.compiler.templates.cpu_attention_backward import CpuAttentionBackwardSchedule
from baregpu.compiler.templates.cpu_attention_decode import CpuDecodeSchedule
from baregpu.compiler.templates.cpu_depthwise import CpuDepthwiseSchedule
from baregpu.compiler.templates.cpu_matmul import CpuMatmulSchedule
from baregpu.compiler.templates.custom import CustomSchedule
from baregpu.compiler.templates.flash import FlashSchedule
from baregpu.compiler.templates.flash_backward import FlashBackwardSchedule
from baregpu.compiler.templates.flash_decode import DecodeSchedule
from baregpu.compiler.templates.loops import LoopSchedule
from baregpu.compiler.templates.matmul import MatmulSchedule
from baregpu.compiler.templates.routines import RoutineSchedule
from baregpu.compiler.templates.rows import RowSchedule
from baregpu.compiler.templates.schedule import Schedule
from baregpu.compiler.templates.texture_matmul import TextureMatmulSchedule
from baregpu.compiler.templates.wgmma import WgmmaSchedule

TEMPLATES: list[type[Schedule]] = [
    CustomSchedule,
    RoutineSchedule,
    CpuDecodeSchedule,
    CpuAttentionSchedule,
    CpuAttentionBackwardSchedule,
    DecodeSchedule,
    FlashSchedule,
    FlashBackwardSchedule,
    RowSchedule,
    WgmmaSchedule,
    TextureMatmulSchedule,
    MatmulSchedule,
    CpuDepthwiseSchedule,
    CpuMatmulSchedule,
    LoopSchedule,
]
"""In order of preference. The last serves whatever the others leave."""
