"""clang's offload bundles: what HIP's device compilation gives, with one code object for each chip."""

import struct

from baregpu.core.errors import CompileError

MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
COMPRESSED_MAGIC = b"CCOB"
COUNT = struct.Struct("<Q")
ENTRY = struct.Struct("<3Q")
"""A member's offset and size, and the length of the target's name, which follows."""
MAX_MEMBERS = 256


def members(image: bytes) -> list[bytes]:
    """The GPU's code objects in a bundle. Any other file is its own only member."""
    if image.startswith(COMPRESSED_MAGIC):
        raise CompileError("the image is a compressed bundle of code objects; compile it with `--no-offload-compress`")
    if not image.startswith(MAGIC):
        return [image]
    damaged = CompileError(f"the bundle of code objects is truncated or damaged, or has over {MAX_MEMBERS} members")
    spans, position = [], len(MAGIC) + COUNT.size
    try:
        (count,) = COUNT.unpack_from(image, len(MAGIC))
        if count > MAX_MEMBERS:
            raise damaged
        for _ in range(count):
            offset, size, name_length = ENTRY.unpack_from(image, position)
            position += ENTRY.size + name_length
            if b"-amdgcn-" in image[position - name_length : position]:
                spans.append((offset, offset + size))
    except (struct.error, OverflowError):
        raise damaged from None
    if (
        position > len(image)
        or any(end > len(image) for _, end in spans)
        or sum(end - start for start, end in spans) > len(image)
    ):
        raise damaged
    if not spans:
        raise CompileError("the bundle has no code object for an AMD GPU")
    return [image[start:end] for start, end in spans]
