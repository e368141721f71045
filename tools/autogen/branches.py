"""The branches of NVIDIA's driver: Debian's headers, with what each later branch changed in them."""

import functools
import re
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tools.autogen.debian import AutogenError
from tools.autogen.target import Target

STATEMENT = re.compile(r"^(?:class )?(\w+)\b.*\n(?:(?:[ })].*)?\n)*", re.MULTILINE)


@dataclass(frozen=True)
class Change:
    """From `branch` on, what matches `old` in the struct or macro `name` is `new`."""

    branch: int
    name: str
    old: str
    new: str

    def apply(self, text: str) -> str:
        struct = rf"^typedef struct[^{{;]*\{{(?:(?!^\}}).)*^\}}\s*{self.name};"
        macro = rf"^#define[ \t]+{self.name}\b[^\n]*"
        found = re.search(f"{struct}|{macro}", text, re.MULTILINE | re.DOTALL) if self.name in text else None
        if found is None:
            return text
        return text[: found.start()] + re.sub(self.old, self.new, found[0], count=1) + text[found.end() :]


@functools.cache
def _changed_copy(root: Path, changes: tuple[Change, ...]) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    shutil.copytree(root, folder.name, dirs_exist_ok=True)
    texts = {path: path.read_text("latin1") for path in Path(folder.name).rglob("*.h")}
    for change in changes:
        changed = {path: new for path, text in texts.items() if (new := change.apply(text)) != text}
        if not changed:
            raise AutogenError(f"{change} changes nothing")
        for path, text in changed.items():
            path.write_text(text, "latin1")
        texts |= changed
    return folder


@dataclass(frozen=True)
class Branched(Target):
    """A module of an interface that changes: what one branch has for itself, or what all have in common."""

    branch: int | None = None
    branches: tuple[int, ...] = ()
    changes: tuple[Change, ...] = ()
    common: tuple[tuple[str, Target], ...] = ()  # the modules that a branch's module completes

    def tree(self, root: Path) -> Path:
        changes = tuple(change for change in self.changes if change.branch <= (self.branch or 0))
        return Path(_changed_copy(root, changes).name) if changes else root

    def body(self, root: Path) -> str:
        if self.branch is None:
            statements, varying = _survey(self, root)
            return _joined({n: text for n, text in statements[self.branches[0]].items() if n not in varying})
        imports = ""
        own: dict[str, str] = {}
        for module, target in self.common:
            statements, varying = _survey(target, root)
            mine = {name: text for name, text in statements[self.branch].items() if name in varying}
            used = set(re.findall(r"\w+", re.sub(r'"[^"\n]*"', "", "".join(mine.values()))))
            # In ruff's order: constants, then classes, each without regard to case.
            if needed := sorted(
                used & statements[self.branch].keys() - varying, key=lambda n: (not n.isupper(), n.lower())
            ):
                imports += f"from baregpu.autogen.{module} import (\n" + "".join(f"    {n},\n" for n in needed) + ")\n"
            own |= mine
        return f"{imports}\n\n{_joined(own)}".lstrip()


@functools.cache
def _survey(target: Branched, root: Path) -> tuple[dict[int, dict[str, str]], set[str]]:
    """Each branch's statements by the names that they define, and the names that differ between branches."""
    statements = {}
    for branch in target.branches:
        body = Target.body(replace(target, branch=branch), root)
        statements[branch] = {found[1]: found[0].rstrip() + "\n" for found in STATEMENT.finditer(body)}
    names = {name for texts in statements.values() for name in texts}
    varying = {name for name in names if len({texts.get(name) for texts in statements.values()}) > 1}
    for name, text in statements[target.branches[0]].items():  # a struct follows those that it contains
        if varying.intersection(re.findall(r"\w+", re.sub(r'"[^"\n]*"', "", text))):
            varying.add(name)
    return statements, varying


def _joined(statements: Mapping[str, str]) -> str:
    text = "".join(f"\n\n{s}\n\n" if s.count("\n") > 1 else s for s in statements.values())
    return re.sub(r"\n{4,}", "\n\n\n", text).strip() + "\n"
