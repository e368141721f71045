"""tinygrad's QCOM driver works on real silicon. So our registers, packets and descriptors must differ for a reason.

Needs the extra `bench`.
"""

import json
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

from tests.outside.adreno_tap import run_ours
from tests.outside.peer.qcom import run_script

EXPLANATIONS = tomllib.loads(Path(__file__).with_name("adreno_differences.toml").read_text())["difference"]


def differences(ours, theirs):
    lines = [f"only baregpu: {name}" for name in ours.keys() - theirs.keys()]
    lines += [f"only tinygrad: {name}" for name in theirs.keys() - ours.keys()]
    for name in ours.keys() & theirs.keys():
        for field, values in ours[name].items():
            if sorted(values) != theirs[name][field]:
                lines.append(
                    f"{name}.{field}: baregpu {' '.join(sorted(values))}, tinygrad {' '.join(theirs[name][field])}"
                )
    return sorted(lines)


def test_every_difference_is_explained():
    script = "from tests.outside.adreno_tap import run_tinygrad; run_tinygrad()"
    theirs = json.loads(run_script(script, "sanitize").output)
    lines = differences(run_ours(), theirs)
    patterns = [pattern for entry in EXPLANATIONS for pattern in entry["lines"]]
    unexplained = [line for line in lines if not any(fnmatchcase(line, pattern) for pattern in patterns)]
    stale = [pattern for pattern in patterns if not any(fnmatchcase(line, pattern) for line in lines)]
    assert not unexplained + stale, "\n".join(["Unexplained:", *unexplained, "Stale:", *stale])


def test_every_explanation_has_a_reason_and_a_source():
    for entry in EXPLANATIONS:
        assert set(entry) == {"lines", "sources", "reason"} and all(entry.values())
