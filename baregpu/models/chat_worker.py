"""Renders one chat template: a request in JSON on standard input, and the reply on standard output.

A template is a program, and jinja2's sandbox bounds neither its time nor its memory; a process of its own can.
This file is run by its path and imports nothing of baregpu, so that it starts quickly.
"""

import json
import resource
import sys
import time
from typing import Any, NoReturn

import jinja2.ext
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _render(template: str, variables: dict[str, Any], max_length: int) -> str:
    """With the options and functions that transformers gives a template."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    sandbox.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    text = sandbox.from_string(template).render(variables)
    if len(text) > max_length:
        _refuse(f"it makes more than {max_length} characters")
    if not text.strip():
        _refuse("it makes no text")
    return text


def _limit(kind: int, most: int) -> None:
    inherited = resource.getrlimit(kind)[1]
    most = most if inherited == resource.RLIM_INFINITY else min(most, inherited)
    resource.setrlimit(kind, (most, most))


if __name__ == "__main__":
    request = json.load(sys.stdin)
    _limit(resource.RLIMIT_CPU, request["seconds"])
    _limit(resource.RLIMIT_AS, request["memory"])
    try:
        reply = {"text": _render(request["template"], request["variables"], request["length"])}
    except MemoryError:
        reply = {"error": f"it needs more than {request['memory'] >> 20} MiB"}
    except Exception as error:  # a template can raise anything
        reply = {"error": " ".join(str(error)[:200].split()) or type(error).__name__}
    print(json.dumps(reply))
