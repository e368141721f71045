"""Builds the machine that MOCKGPU and MOCKGPU_OPTIONS describe."""

from baregpu.mockgpu.amd.card import build_card
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.kfd.driver import KfdDriver
from baregpu.mockgpu.spec import parse_gpus, parse_options


def create_host(spec: str, options: str) -> MockHost:
    """A fresh machine. Each kind of device adds its own files to the host."""
    chips, variants = parse_gpus(spec), parse_options(options)
    host = MockHost()
    KfdDriver(host, [build_card(chip, variants) for chip, pci in chips if not pci], variants).install()
    return host
