"""The records of a 64-bit, little-endian ELF file, for images that pyelftools cannot write or open (the gABI)."""

import struct

MAGIC = b"\x7fELF\x02\x01\x01"
"""With the class, the byte order and the version."""
HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SEGMENT = struct.Struct("<IIQQQQQQ")
SYMBOL = struct.Struct("<IBBHQQ")
RELOCATION = struct.Struct("<QQq")
DYNAMIC = struct.Struct("<QQ")
