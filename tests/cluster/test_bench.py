import json
import sys

import numpy as np
import pytest

import cuda_double
import pyxfer
from cluster.commands import listener, run
from pyxfer._cli import _session, _trace, _workloads, main
from pyxfer._cli._pool import Pool

QUICK = "--seconds", "0.01", "--pool", "4M"
LINES = ['{"timestamp": 0, "input_length": 100}', '{"timestamp": 1500, "input_length": 17}']


def test_a_sweep_on_one_host(transport, tmp_path):
    plot = tmp_path / "sweep.SVG"
    flags = "--sizes", " 404, 4kib,", "--pieces", "3,64", "--transports", transport
    result = json.loads(run("bench", *QUICK, *flags, "--json", "--plot", plot).stdout)
    cells = result["cells"]
    assert {
        (cell["shape"], cell["piece_size"], cell["pieces"], cell["operation"]) for cell in cells
    } == {
        (shape, size, pieces, operation)
        for shape, counts in (("single", [1]), ("list", [3, 64]), ("grid", [3, 64]))
        for size in (404, 4096)
        for pieces in counts
        for operation in ("write", "read")
    }
    for cell in cells:
        assert cell["verified"] and cell["transports"] == [transport]
        assert sum(cell["nics"].values()) == cell["transfers"] * cell["pieces"] * cell["piece_size"]
    assert "grid of 64, read" in plot.read_text()


def test_both_ends_print_the_table():
    with listener("bench", "--pool", "1M") as far:
        table = run("bench", *QUICK, "--peer", far.address, "--shapes", "LIST").stdout
        assert (far.stdout.read(), far.wait()) == (table, 0)
    rows = [line.split()[:5] for line in table.splitlines() if line.startswith("list")]
    assert rows[-1] == ["list", "64", "KiB", "8", "read"]  # as much as the smaller pool holds
    assert "All bytes verified" in table


def test_gpu_memory_on_a_driver_double():
    flags = *QUICK, "--memory", "CUDA:1", "--sizes", "4K", "--json"
    result = json.loads(run("bench", *flags, env=cuda_double.environment()).stdout)
    assert result["verified"] and result["memory"] == {"local": "cuda", "remote": "cuda"}
    error = run("bench", "--memory", "cuda:2", env=cuda_double.environment(), status=1).stderr
    assert "there is no cuda:2" in error


def test_a_listener_ends_when_its_client_is_lost():
    with listener("bench", "--pool", "1M") as far:
        client = _session.Client("bench", far.address, "host", 4096)
        client.greet()
        client.engine.close()
        assert far.wait() == 1 and "left before" in far.stderr.read()


def test_an_engine_that_is_no_listener_is_left_alone(node):
    assert "pyxfer-bench" in run("bench", *QUICK, "--peer", node.address, status=1).stderr
    assert node.stats()["counters"]["notifications"] == 0


@pytest.mark.parametrize("fault", ["missing", "swapped"])
@pytest.mark.parametrize("replay", [False, True])
def test_wrong_bytes_are_caught(monkeypatch, capsys, tmp_path, fault, replay):
    write_grid = pyxfer.Peer.write_grid

    def faulty(peer, fields, here, there):
        pages = (here[1:], there[1:]) if fault == "missing" else (np.roll(here, 1), there)
        return write_grid(peer, fields, *pages)

    monkeypatch.setattr(pyxfer.Peer, "write_grid", faulty)
    (trace := tmp_path / "trace").write_text("\n".join(LINES))
    flags = ["--trace", str(trace), "--model", "llama-3-8b", "--tp", "8"]
    flags = flags if replay else ["--seconds", "0.01", "--shapes", "grid", "--sizes", "256"]
    assert main(["bench", "--pool", "4M", *flags]) == 1
    output = capsys.readouterr()
    assert "WRONG" in output.err and "verified" not in output.out


@pytest.mark.parametrize("size", [1, 6, 404, 4096])
def test_any_flipped_bit_changes_the_checksum(size):
    pool, span = Pool("host", 8 * size), 8 * size
    pool.fill(span)
    intact = pool.checksum(span, size)
    for bit in np.random.default_rng(0).integers(8 * span, size=200).tolist():
        pool.buffer[bit // 8] ^= 1 << bit % 8
        assert pool.checksum(span, size) != intact
        pool.buffer[bit // 8] ^= 1 << bit % 8


def test_a_trace_replays_through_a_pool_smaller_than_a_prompt(tmp_path):
    trace, plot = tmp_path / "trace.jsonl", tmp_path / "trace.png"
    trace.write_text("\n".join([*LINES, "past the limit, so never read"]))
    flags = "--trace", trace, "--model", "Llama-3-70B", "--tp", 4, "--requests", 2, "--plot", plot
    result = json.loads(run("bench", "--pool", "4M", *flags, "--json").stdout)["trace"]
    assert result["verified"] and (result["requests"], result["piece_size"]) == (2, 16 * 512)
    assert result["bytes"] == (7 + 2) * 16 * 512 * 160 <= sum(result["nics"].values())
    assert 0 < result["latency"]["p50"] <= result["latency"]["max"]
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_queueing_follows_the_timestamps():
    assert list(_workloads._with_queueing([10, 0, 0, 1], [1, 2, 3, 1])) == [2, 5, 5, 1]


def test_a_trace_as_windows_saves_it(tmp_path):
    (path := tmp_path / "t").write_bytes(f"\ufeff{LINES[0]},\r\n\r\n  {LINES[1]} \r\n".encode())
    assert [list(column) for column in _trace.read(path, None)] == [[0, 1.5], [100, 17]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"timestamp": 0,', "each line must.* at column 16"),
        ("[1]", "each line must"),
        ("[" * 100000, "each line must"),
        ('{"timestamp": 0}', "input_length is missing"),
        ('{"timestamp": NaN, "input_length": 1}', "timestamp is NaN"),
        ('{"timestamp": 0, "input_length": -1}', "input_length is -1"),
        ('{"timestamp": 0, "input_length": 1.5}', "input_length is 1.5"),
        ('{"timestamp": 0, "input_length": true}', "input_length is true"),
        ('{"timestamp": 0, "input_length": 1e12}', "input_length is 1000000000000"),
        ("x" * (2 << 20), "longer than"),
    ],
    ids=range(10),
)
def test_a_malformed_line_is_reported_with_its_number(tmp_path, line, cause):
    (path := tmp_path / "t").write_text(f"{LINES[0]}\n\n{line}\n")
    with pytest.raises(ValueError, match=f"line 3: ({cause})"):
        _trace.read(path, None)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--sizes 4X", 2, "no size such as"),
        ("--shapes cube", 2, "single, list, grid"),
        ("--seconds nan", 2, "no number of seconds"),
        ("--sizes 4,096", 2, "write each number without them"),
        ("--listen 7000", 2, "no HOST or HOST:PORT"),
        ("--peer tcp://127.0.0.1:1", 2, "no HOST or HOST:PORT"),
        ("--trace t", 1, "--model"),
        ("--tp 8", 1, "--trace"),
        ("--trace t --model deepseek-v3 --sizes 4K", 1, "leave out --sizes"),
        ("--listen 127.0.0.1:0 --shapes list", 1, "give --shapes to the end that runs --peer"),
        ("--trace missing --model deepseek-v3", 1, "No such file"),
        ("--plot chart.docx", 1, "png"),
        ("--plot missing/chart.png", 1, "cannot write"),
        ("--pool 1M --sizes 1M", 1, "needs --pool 2097152"),
        ("--transports pigeon", 1, "tcp"),
    ],
)
def test_bad_flags_are_explained(flags, status, cause, capsys):
    with pytest.raises(SystemExit) as caught:
        sys.exit(main(["bench", *flags.split()]))
    assert caught.value.code == status and cause in capsys.readouterr().err
