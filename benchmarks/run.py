"""Run the benchmarks in a network namespace that has only loopback. Arguments go to pytest."""

import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent

if __name__ == "__main__":
    sys.path.insert(0, str(HERE / "yardstick"))
    from yardstick import isolate

    isolate()
    sys.exit(pytest.main([str(HERE), "--benchmark-columns=median,min,max,rounds", *sys.argv[1:]]))
