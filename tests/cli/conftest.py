import json

import pytest

from baregpu.cli.main import main
from tests.models import tiny


class CommandLine:
    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, *arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *self.capsys.readouterr()

    def output(self, *arguments):
        status, out, err = self.run(*arguments)
        assert status == 0, err
        return out

    def json(self, *arguments):
        return json.loads(self.output(*arguments, "--json"))

    def error(self, *arguments):
        """The one line of a command that must fail."""
        status, out, err = self.run(*arguments)
        assert status != 0
        assert out == ""
        assert len(err.splitlines()) == 1, err
        return err


@pytest.fixture
def cli(capsys):
    return CommandLine(capsys)


@pytest.fixture
def model(tmp_path):
    return tiny.write_model(tmp_path / "modèle à moi")
