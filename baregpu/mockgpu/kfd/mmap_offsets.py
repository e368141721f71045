"""What an mmap offset of /dev/kfd encodes (kfd_priv.h)."""

MMIO, RESERVED_MEMORY, EVENTS, DOORBELL = range(4)
_KIND_SHIFT = 62
_GPU_ID_SHIFT = 46


def encode(kind: int, gpu_id: int = 0) -> int:
    return kind << _KIND_SHIFT | gpu_id << _GPU_ID_SHIFT


def decode(offset: int) -> tuple[int, int]:
    """The kind and the GPU id."""
    return offset >> _KIND_SHIFT & 3, offset >> _GPU_ID_SHIFT & 0xFFFF
