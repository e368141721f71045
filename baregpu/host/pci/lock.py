"""One owner for each card, among all processes and users.

The lock is flock(2) on the card's `config` in sysfs. Everybody can open that file, nobody can replace it, and the
lock ends with its process, however that ends.
"""

import os
from contextlib import closing

from baregpu.host.interface import DeviceFile, Host
from baregpu.host.pci.sysfs import PciInfo

PATIENCE_SECONDS = 0.1
"""A process that only probes holds a lock for an instant."""
RETRY_SECONDS = 0.005

_held: dict[tuple[Host, str], DeviceFile] = {}


def held_here(host: Host, address: str) -> bool:
    return (host, address) in _held


def held_elsewhere(host: Host, info: PciInfo) -> bool:
    with closing(host.open_for_reading(path(info))) as file:
        return not file.try_lock(shared=True)


def acquire(host: Host, info: PciInfo) -> bool:
    file = host.open_for_reading(path(info))
    deadline = host.clock.now() + PATIENCE_SECONDS
    try:
        while not file.try_lock():
            if host.clock.now() > deadline:
                return False
            host.clock.sleep(RETRY_SECONDS)
        _held[host, info.address] = file
        return True
    finally:
        if _held.get((host, info.address)) is not file:
            file.close()


def release(host: Host, address: str) -> None:
    if file := _held.pop((host, address), None):
        file.close()


def path(info: PciInfo) -> str:
    return f"{info.folder}/config"


def busy_message(file: str) -> str:
    return f"another process holds it; wait for that to end, or find it with `sudo fuser -v {file}`"


def _close_in_child() -> None:
    """A child's copy of the file would keep the lock alive after its parent has gone."""
    for host, address in list(_held):
        release(host, address)


os.register_at_fork(after_in_child=_close_in_child)
