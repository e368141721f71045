"""Headers from Debian packages, through an apt configuration that leaves the system alone."""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


class AutogenError(Exception):
    """A failure that the generator reports in one line."""


@dataclass(frozen=True)
class Package:
    """One exact Debian package, and the files wanted from it."""

    name: str
    suite: str
    version: str
    sha256: str
    files: tuple[str, ...]  # folders; in a tarball, patterns too
    inner_tarball: bool = False  # the files are in a source tarball inside the package
    successors: str = ""  # a regular expression, if later releases go by other names
    component: str = "main"
    source: bool = False  # a source package, whose upstream tarball has the files and the checksum


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baregpu"
    return Path(os.environ.get("BAREGPU_CACHE") or default).resolve() / "debian"


def run(*command: str | Path, cwd: Path | None = None) -> str:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode:
        raise AutogenError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def system_mirror() -> str:
    """The Debian mirror that this system's apt already uses."""
    uris = run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
    for uri in uris:
        if uri.rstrip("/").endswith("/debian"):
            return uri
    raise AutogenError("apt has no Debian mirror; run this on Debian, or in a Debian container")


class Suite:
    """A private apt that knows one component of one Debian suite."""

    def __init__(self, name: str, component: str, source: bool = False, architecture: str = "amd64") -> None:
        """The pinned checksums are those of amd64 packages."""
        self.source = source
        kind = "deb-src" if source else "deb"
        folder = cache_folder() / "apt" / f"{name}-{component}-{kind}-{architecture}"
        for part in ("lists/partial", "cache/archives/partial"):
            (folder / part).mkdir(parents=True, exist_ok=True)
        sources = folder / "sources.list"
        sources.write_text(f"{kind} [arch={architecture} signed-by={KEYRING}] {system_mirror()} {name} {component}\n")
        self.options = [
            f"-oDir::Etc::sourcelist={sources}",
            "-oDir::Etc::sourceparts=-",
            f"-oDir::State::lists={folder / 'lists'}",
            "-oDir::State::status=/dev/null",
            f"-oDir::Cache={folder / 'cache'}",
            f"-oAPT::Architecture={architecture}",
        ]
        run("apt-get", *self.options, "update")

    def versions(self, name: str) -> list[str]:
        """The versions on offer, newest first."""
        rows = run("apt-cache", *self.options, "madison", name).splitlines()
        versions = [row.split("|")[1].strip() for row in rows]
        if self.source:  # apt sorts only binary packages
            versions.sort(key=lambda version: [int(n) for n in re.findall(r"\d+", version)], reverse=True)
        return versions

    def newest(self, package: Package) -> tuple[str, str]:
        """The name and version of the package's latest release."""
        names = [package.name]
        if package.successors:
            found = run("apt-cache", *self.options, "search", "--names-only", package.successors)
            names += [row.split()[0] for row in found.splitlines()]
        names.sort(key=lambda name: [int(n) for n in re.findall(r"\d+", name)], reverse=True)
        for name in names:
            if versions := self.versions(name):
                return name, versions[0]
        raise AutogenError(f"Debian {package.suite} has no {package.name}")

    def download(self, name: str, version: str, folder: Path) -> Path:
        if self.source:
            run("apt-get", *self.options, "source", "--download-only", "--tar-only", f"{name}={version}", cwd=folder)
            return next(folder.glob("*.orig.tar.?z"))
        run("apt-get", *self.options, "download", f"{name}={version}", cwd=folder)
        return next(folder.glob("*.deb"))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def extract(package: Package, deb: Path, folder: Path) -> None:
    folder.mkdir()
    contents = deb.with_suffix(".d")
    if not package.source:
        run("dpkg-deb", "-x", deb, contents)
    if package.source or package.inner_tarball:
        tarball = deb if package.source else next(contents.glob("usr/src/*.tar.xz"))
        patterns = [f"*/{pattern}" for pattern in package.files]
        options = ["-I", "xz -T0", "--strip-components=1", "--wildcards"]
        run("tar", "-xf", tarball, "-C", folder, *options, *patterns)
    else:
        for path in package.files:
            shutil.copytree(contents / path, folder / path, symlinks=True)


def unpack(package: Package, *, or_newer: bool = False) -> Path:
    """The folder that holds the package's files, downloaded if need be.

    With `or_newer`, the suite's latest release stands in for a version that Debian has dropped.
    That serves to check the bindings, but not to generate them.
    """
    wanted = hashlib.sha256(repr((package.sha256, package.files)).encode()).hexdigest()[:12]
    folder = cache_folder() / f"{package.name}-{wanted}"
    if folder.exists():
        return folder
    suite = Suite(package.suite, package.component, package.source)
    name, version = package.name, package.version
    pinned = version in suite.versions(name)
    if not pinned:
        name, version = suite.newest(package)
        folder = cache_folder() / f"{name}-{version}-{wanted}"
        if or_newer and folder.exists():
            return folder
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        deb = suite.download(name, version, Path(scratch))
        digest = sha256_of(deb)
        if pinned and digest != package.sha256:
            raise AutogenError(f"{name} {version} has SHA-256 {digest}, not {package.sha256}")
        if not pinned and not or_newer:
            raise AutogenError(
                f"Debian {package.suite} no longer has {package.name} {package.version}; "
                f"pin {name} {version} (SHA-256 {digest}) in tools/autogen/targets/packages.py"
            )
        extract(package, deb, Path(scratch) / "files")
        (Path(scratch) / "files").rename(folder)  # last, so that a cut run leaves no half tree
    return folder
