"""`baregpu mock run -- COMMAND...`"""

import argparse

from baregpu.mockgpu.run import command


def run(options: argparse.Namespace) -> int:
    words: list[str] = options.program
    if words[:1] == ["--"]:
        words = words[1:]
    if not words:
        options.refuse("name a command, as in `MOCKGPU=1 baregpu mock run -- python train.py`")
    return command.run(words)
