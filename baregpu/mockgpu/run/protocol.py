"""What the shim and a server say to each other, over one SOCK_SEQPACKET connection for each call.

The shim sends a call, and then carries out the server's orders until one of them ends the call.
"""

import enum
import struct

MESSAGE = struct.Struct("<7Q")
"""A call or an order, and its arguments."""
RESULT = struct.Struct("<q")
"""The shim's answer to an order: a value, or an errno negated. One byte instead says that a signal has come."""
MAX_DATA_BYTES = 32 << 10
WORD_MASK = (1 << 64) - 1

TREE = "tree"
SPAWNER = "start"
"""Names in the folder of a run. The other sockets there are named after their clients."""

MARK = 0o1000
"""The sticky bit marks a socket as one of the mock's files. Its modification time is then its device number."""


class Call(enum.IntEnum):
    OPEN = 1  # path, length, flags
    IOCTL = 2  # inode, request, argument
    MMAP = 3  # inode, address, size, protection, flags, offset
    FORKED = 4  # From a new child, to its parent's server


class Order(enum.IntEnum):
    RETURN = 1  # result
    RETURN_FILE = 2  # close on exec; with a descriptor
    READ = 3  # address, size. The bytes follow the result
    WRITE = 4  # address, size. The bytes come in a message of their own
    IDENTIFY = 5  # descriptor. The result is its inode, or zero
    MAP = 6  # address, size, protection, flags, offset; with a descriptor
    MOVE = 7  # address, size, protection; with the mirror's descriptor, or without to make the pages private
    SLEEP = 8  # Signal handlers may run from now on. It has no result
