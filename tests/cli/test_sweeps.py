"""`baregpu bench copy` and `bench allreduce`."""

import json

import pytest

import baregpu as bg
from baregpu.cli import sweeps, timing
from baregpu.cli.main import main
from baregpu.hcq import transfer


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(timing, "MEASURE_SECONDS", 0)
    monkeypatch.setattr(timing, "MIN_ROUNDS", 1)


@pytest.mark.mockgpu("gfx1100*2,sm_89")
def test_copy_covers_each_direction_size_and_pair(mockgpu, cli, tmp_path):
    report = cli.json("bench", "copy", "--max-bytes=16K", "--plot", tmp_path / "a plot.svg")
    assert report["mock"] and [each["device"] for each in report["results"]] == ["amd:0", "amd:1", "nv:0"]
    for rows in (each["sizes"] for each in report["results"]):
        assert [row.pop("bytes") for row in rows] == [4096, 16384]
        assert all(len(row) == 5 and min(row.values()) > 0 for row in rows)
    direct = {(pair["from"], pair["to"]) for pair in report["matrix"] if pair["direct"]}
    assert len(report["matrix"]) == 6 and direct == {("amd:0", "amd:1"), ("amd:1", "amd:0")}
    assert "not the speeds of a GPU" in (tmp_path / "a plot.svg").read_text()
    table = cli.output("bench", "copy", "--max-bytes=4K", "--device=amd:0,nv:0")
    assert table.count("not the speeds of a GPU") == 3 and "4.0 KiB" in table


def test_allreduce_has_the_bandwidths_of_nccl_tests(cli):
    report = cli.json("bench", "allreduce", "--max-bytes=16K", "--device=amd:0,amd:1,nv:0")
    assert report["mock"] and len(report["results"]) == 2
    for row in report["results"]:
        assert row["algbw"] == pytest.approx(row["bytes"] / row["time_us"] / 1e3)
        assert row["busbw"] == pytest.approx(row["algbw"] * 4 / 3)


def test_a_copy_that_loses_data_fails(cli, monkeypatch):
    upload = transfer.upload
    monkeypatch.setattr(transfer, "upload", lambda buffer, source: upload(buffer, source[:-1]))
    assert "(to_device) gave wrong data" in cli.error("bench", "copy", "--json", "--device=amd:0")


def test_a_sweep_keeps_its_results_when_the_host_runs_out_of_memory(capsys, monkeypatch):
    pattern = sweeps.pattern
    monkeypatch.setattr(sweeps, "pattern", lambda size: pattern(size) if size == 4096 else bytearray(1 << 60))
    assert main(["bench", "copy", "--json", "--device=cpu"]) == 0
    out, err = capsys.readouterr()
    assert [row["bytes"] for row in json.loads(out)["results"][0]["sizes"]] == [4096]
    assert "stopping before 16.0 KiB" in err


def test_a_wrong_sum_fails(cli, monkeypatch):
    reduce = bg.collectives.all_reduce
    monkeypatch.setattr(bg.collectives, "all_reduce", lambda parts: reduce(parts, "max"))
    assert "a wrong sum" in cli.error("bench", "allreduce", "--json", "--device=amd:0,amd:1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["allreduce", "--device=amd:0"], "two devices or more"),
        (["copy", "--device=amd:0,amd"], "names a device twice"),
        (["copy", "--max-bytes=1K"], "4K or more"),
        (["copy", "--device=cpu", "--plot=a.txt"], "end the name with .png"),
        (["copy", "--device=cpu", "--plot=/no/such/folder/a.png"], "No such file"),
        (["matmul", "--plot=a.png"], "are for copy and allreduce"),
    ],
)
def test_bad_arguments_get_one_line(cli, arguments, message):
    assert message in cli.error("bench", *arguments)
