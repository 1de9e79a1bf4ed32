"""The comparison of files.py, on the disk that holds /var/tmp."""

import files
import pytest


@pytest.mark.parametrize("count", [1, 64])
def test_files(benchmark, count):
    work = files.Work(files.SIZE, files.PIECE, count)
    rows = benchmark.pedantic(files.measure, (work, "/var/tmp", files.ROUNDS), rounds=1)
    for name, row in rows.items():
        if "io_uring /" in name or name == "pyxfer io_uring":
            benchmark.extra_info.update(
                zip((f"{name}: {title}" for title in files.TITLES), row, strict=True)
            )
