"""Boots Debian's kernel in QEMU, with this Python and this checkout shared read-only, and with no network."""

import json
import lzma
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

from tools.autogen import debian

ROOT = Path(__file__).resolve().parents[3]
BOOT_MODULES = ("virtio_pci", "9pnet_virtio", "9p")
LATER_MODULES = ("vfio_iommu_type1", "vfio_pci", "snd_hda_intel")
KERNEL_PARAMETERS = "console=ttyS0 quiet panic=-1 mitigations=off intel_iommu=on baregpu.guest"
SECONDS = 400

INIT = """#!/boot/busybox sh
export PATH=/boot PYTHONPATH={root} LD_LIBRARY_PATH={libraries} PYTHONDONTWRITEBYTECODE=1 HOME=/
/boot/busybox --install -s /boot
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
mkdir /dev/shm; mount -t tmpfs tmpfs /dev/shm; mount -t securityfs none /sys/kernel/security
for module in {boot_modules}; do /boot/modprobe $module; done
{mounts}
{python} -m tests.outside.qemu.checks {scenario} 3>/dev/ttyS1
poweroff -f
"""
# What the printed remedies call, so that the checks can run them word for word.
SUDO = '#!/bin/sh\nexec "$@"\n'
MODPROBE = """#!/boot/busybox sh
for step in $(cat /modules/$(echo $1 | tr - _).order); do [ -d /sys/module/$step ] || insmod /modules/$step.ko; done
"""


def kernel_folder(suite_name):
    """The suite's current kernel, and the modules that the checks need, each with the order to load it in."""
    suite = debian.Suite(suite_name, "main")
    depends = debian.run("apt-cache", *suite.options, "depends", "linux-image-amd64")
    package = re.search(r"Depends: (linux-image-\S+)", depends)[1]
    wanted = zlib.crc32(repr(BOOT_MODULES + LATER_MODULES).encode())
    folder = debian.cache_folder() / f"{package}-{wanted:08x}"
    if folder.exists():
        return folder
    with tempfile.TemporaryDirectory(dir=debian.cache_folder()) as name:
        scratch = Path(name)
        debian.run("dpkg-deb", "-x", suite.download(package, suite.versions(package)[0], scratch), scratch / "deb")
        modules = scratch / "out/modules"
        modules.mkdir(parents=True)
        shutil.copy(next(scratch.glob("deb/boot/vmlinuz-*")), scratch / "out/vmlinuz")
        packed = {path.name.partition(".")[0].replace("-", "_"): path for path in scratch.glob("deb/**/*.ko*")}

        def unpack(module):
            if module not in packed:  # It is built in.
                return []
            code = packed[module].read_bytes()
            code = lzma.decompress(code) if packed[module].suffix == ".xz" else code
            (modules / f"{module}.ko").write_bytes(code)
            needs = re.search(rb"\0depends=([\w,-]*)\0", code)[1].decode().replace("-", "_")
            return [*(first for need in needs.split(",") for first in unpack(need)), module]

        for module in BOOT_MODULES + LATER_MODULES:
            (modules / f"{module}.order").write_text(" ".join(unpack(module)))
        (scratch / "out").rename(folder)
    return folder


def shared_folders():
    wanted = {Path("/usr"), ROOT, *(Path(path).resolve() for path in (sys.prefix, sys.base_prefix))}
    return sorted(folder for folder in wanted if not wanted.intersection(folder.parents))


def make_initramfs(kernel, scenario, scratch):
    tree = scratch / "tree"
    shutil.copytree(kernel / "modules", tree / "modules")
    for folder in ("boot", "proc", "sys", "dev", *(str(folder)[1:] for folder in shared_folders())):
        (tree / folder).mkdir(parents=True, exist_ok=True)
    for name in ("bin", "lib", "lib64"):
        (tree / name).symlink_to(f"usr/{name}")
    shutil.copy(shutil.which("busybox"), tree / "boot/busybox")
    mounts = (
        f"mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 share{n} {shlex.quote(str(folder))}"
        for n, folder in enumerate(shared_folders())
    )
    # The interpreter itself, for the links that lead to it may pass through folders that are not shared.
    search_path = ":".join([str(ROOT), *(str(Path(path).resolve()) for path in sys.path if "-packages" in path)])
    init = INIT.format(
        root=shlex.quote(search_path),
        libraries=shlex.quote(str(Path(sys.base_prefix).resolve() / "lib")),
        boot_modules=" ".join(BOOT_MODULES),
        mounts="\n".join(mounts),
        python=shlex.quote(str(Path(sys.executable).resolve())),
        scenario=scenario,
    )
    for name, script in (("init", init), ("boot/sudo", SUDO), ("boot/modprobe", MODPROBE)):
        (tree / name).write_text(script)
        (tree / name).chmod(0o755)
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    archive = subprocess.run(
        ["busybox", "cpio", "-o", "-H", "newc"], input=names.encode(), cwd=tree, capture_output=True, check=True
    )
    (scratch / "initramfs").write_bytes(archive.stdout)
    return scratch / "initramfs"


def boot(kernel, scenario, hardware, parameters, scratch):
    """Run one scenario of checks.py. Returns each check's report, and the console."""
    for tool in ("qemu-system-x86_64", "busybox"):
        assert shutil.which(tool), f"{tool} is missing: apt install qemu-system-x86 busybox-static"
    console, results = scratch / "console", scratch / "results"
    command = ["qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-m", "1G", "-nodefaults", "-no-reboot"]
    command += ["-nic", "none", "-display", "none", "-serial", f"file:{console}", "-serial", f"file:{results}"]
    command += ["-kernel", kernel / "vmlinuz", "-initrd", make_initramfs(kernel, scenario, scratch)]
    command += [
        "-append",
        f"{KERNEL_PARAMETERS} {parameters}",
        *hardware.split(),
    ]
    for number, folder in enumerate(shared_folders()):
        options = "security_model=none,readonly=on,multidevs=remap"
        command += ["-virtfs", f"local,path={str(folder).replace(',', ',,')},mount_tag=share{number},{options}"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=SECONDS)
    assert done.returncode == 0, done.stderr
    reports = [json.loads(line) for line in results.read_text().splitlines() if line.startswith("{")]
    return {report["check"]: report for report in reports}, console.read_text(errors="replace")
