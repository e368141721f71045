import pytest

from baregpu import machine
from baregpu.cli import bench_workloads, timing
from baregpu.cli.bench_kernels import CARD_BURST, Trial
from baregpu.cli.bench_problems import Problem, problem_of
from baregpu.cli.main import _parser
from baregpu.counting import counting
from tools.hardware import kernels
from tools.hardware.process import Outcome
from tools.hardware.report import Report, torch_on


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(timing, "MEASURE_SECONDS", 0)


@pytest.mark.parametrize(
    "words",
    [
        "gemv --shape=33x256 --dtype=q4_k",
        "conv --shape=1x3x5x4x2 --backward",
        "attention --shape=1x2x9x8 --causal --backward",
        "attention --shape=1x2x9x8 --decode --dtype=bfloat16",
    ],
)
def test_a_real_device_gives_rates_and_no_counts(cli, words):
    (result,) = cli.json("bench", *words.split(), "--device=cpu")["results"]
    assert result["gflops"] > 0 and not result["mock"] and "counts" not in result


def test_a_plain_matmul_is_float32_at_1024_on_every_device(cli):
    options = _parser().parse_args(["bench", "matmul"])
    for cpu, small in [(True, False), (False, True), (False, False)]:
        assert problem_of(options, cpu=cpu, small=small) == Problem("matmul", (1024,) * 3, "float32")
    for result in cli.json("bench", "matmul", "--shape=8", "--device=cpu,amd:0")["results"]:
        assert (result["size"], result["dtype"], result["mock"]) == (8, "float32", result["device"] != "cpu")
        assert result["gflops"] == pytest.approx(2 * 8**3 / 1e3 / result["time_us"]) and result["numpy_gflops"] > 0


def test_a_mock_gives_counts_and_says_that_they_are(cli):
    words = ["bench", "gemv", "--shape=64x1024", "--device=amd:0,nv:0"]
    for result in cli.json(*words)["results"]:
        counts = result["counts"]
        assert result["dtype"] == "float16" and counts["fewest_bytes"] == 2 * 64 * 1024 + 4 * (1024 + 64)
        assert counts["fewest_bytes"] <= counts["distinct_bytes"] < 1.05 * counts["fewest_bytes"]
    text = cli.output(*words)
    for part in (
        "counts, not speeds",
        "mix (RDNA3)",
        "mix (PTX)",
        "bank conflicts",
        "registers",
        "spills",
        "occupancy",
    ):
        assert part in text


@pytest.mark.parametrize("name", ["amd:0", "nv:0", "cuda:0"])
def test_every_call_of_a_cards_burst_runs_although_only_the_last_is_awaited(monkeypatch, name):
    monkeypatch.setattr(machine, "is_mock", lambda _: False)
    trial = Trial(bench_workloads.workload_of(Problem("gemv", (64, 1024), "float16")), machine.device(name))
    with counting() as counted:
        assert min(trial.figures().values()) > 0
    products = [kernel for kernel in counted if "64x1024" in kernel.name]
    assert len(products) == (2 + timing.MIN_ROUNDS) * CARD_BURST


def test_a_wrong_result_is_an_error(cli, monkeypatch):
    monkeypatch.setattr(bench_workloads.bg.Tensor, "__matmul__", lambda x, y: x * y)
    assert "differs from NumPy's" in cli.error("bench", "matmul", "--shape=8", "--device=cpu")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("matmul --shape=0", "not a shape"),
        ("matmul --shape=8x8", "is MxNxK"),
        ("matmul --shape=99999x99999x1", "the limit is 2^31"),
        ("matmul --dtype=Q4_K", "one of float32"),
        ("matmul --causal", "--causal is not for matmul"),
        ("gemv --shape=100 --dtype=Q8_0", "blocks of 32"),
        ("attention --decode --backward", "leave out"),
        ("copy --dtype=float16", "--dtype is not for copy"),
        ("conv --plot=a.png", "not for conv"),
    ],
)
def test_a_bad_option_gets_one_line(cli, words, message):
    assert message in cli.error("bench", *words.split(), "--device=cpu")


def test_the_hardware_report_sets_each_kernel_beside_its_peer(tmp_path):
    matmul, gemv = Problem("matmul", (4096,) * 3, "tf32"), Problem("gemv", (32768, 16384), "Q4_K")
    ours = {kernels.rate_name(matmul): 89.0, kernels.rate_name(gemv): 19.0, kernels.copy_name(gemv): 20.0}
    report = Report(tmp_path / "report.md", [])
    report.record("nv:0", "kernels", Outcome("passed", result=ours))
    assert f"| nv:0 | {matmul} | PyTorch | not measured | at least 0.9 |" in report.text()
    report.record(torch_on("nv:0"), "kernels", Outcome("passed", result={kernels.rate_name(matmul): 100.0}))
    assert f"| nv:0 | {matmul} | PyTorch | 0.89 | at least 0.9: **missed** |" in report.text()
    assert f"| nv:0 | {gemv} | a copy | 0.95 | at least 0.9: met |" in report.text()
