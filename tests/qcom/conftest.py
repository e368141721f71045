import pytest

import baregpu as bg


@pytest.fixture
def qcom():
    return bg.device("qcom:0")


@pytest.fixture
def requests(qcom, monkeypatch):
    """Each ioctl's number and argument."""
    seen, call = [], qcom.file.call
    monkeypatch.setattr(qcom.file, "call", lambda *args: (seen.append(args), call(*args))[1])
    return seen
