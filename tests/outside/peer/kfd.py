"""tinygrad's file access, on a mock machine. Its KFD driver above that is untouched."""

from tinygrad.runtime import ops_amd
from tinygrad.runtime.support.hcq import FileIOInterface


def connect(host):
    class MockFile(FileIOInterface):
        def __init__(self, path, _flags=0):
            self.path = path
            if path.startswith("/dev/"):
                self.file = host.open(path)
                self.fd = self.file.fd
            elif not host.exists(path):
                raise FileNotFoundError(path)

        def __del__(self):
            pass  # the descriptor is the mock's, not Linux's

        def ioctl(self, request, argument):
            return self.file.ioctl(request, argument)

        def mmap(self, start, size, _protection, _flags, offset):
            return self.file.map(offset, size, start or None).address

        def read(self):
            return host.read_text(self.path)

        def listdir(self):
            return host.list_dir(self.path)

    ops_amd.FileIOInterface = MockFile
