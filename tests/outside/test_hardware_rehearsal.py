"""The whole of `make hardware` on a mock, and its PyTorch benchmarks on the host. Needs the extra `bench`."""

from tests.machines import run_command
from tools.hardware import measures, torch_peer


def test_a_mock_card_passes_and_is_never_provoked(tmp_path):
    path = tmp_path / "report.md"
    result = run_command(["-m", "tools.hardware", "--report", path], 295, MOCKGPU="gfx1100")
    report = path.read_text()
    assert result.returncode == 0 and "All passed on the mock" in result.stdout, report
    assert "Its figures are not a GPU's" in report and "faults and hangs" not in report
    for name in (measures.LAUNCH, measures.REPLAY, measures.UPLOAD, measures.MATMUL, measures.ERROR):
        assert f"| {name} |" in report


def test_pytorch_gives_the_same_measures():
    figures = torch_peer.measure("cpu")
    assert figures.pop(measures.ERROR) <= measures.TOLERANCE
    assert len(figures) == 6 and min(figures.values()) > 0
