"""TCP between two network namespaces over links of 1, 1, 1 and 0.25 Gb/s, and with each one cut."""

import statistics
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from harness import MIB, pattern
from rdma.links import Links

MEGABITS, NBYTES = [1000, 1000, 1000, 250], 256 * MIB


def write(here):
    transfer = here.write()
    transfer.wait()
    return transfer.stats()


def main():
    expected = pattern(NBYTES, 1)
    with Links(MEGABITS) as links:
        sender, receiver = links.pair(NBYTES)
        seconds = statistics.median(sender.call(write)["elapsed"] for _ in range(5))
        rate = NBYTES * 8 / seconds / 1e6
        print(f"all links: {rate:.0f} Mb/s, {rate / sum(MEGABITS):.1%} of their sum")
    for link in range(len(MEGABITS)):
        with Links(MEGABITS) as links:
            sender, receiver = links.pair(NBYTES)
            sender.start(write)
            time.sleep(seconds / 3)
            links.cut(link)
            stats = sender.result()
            assert np.array_equal(receiver.memory("pool"), expected)
            print(f"link {link} cut: {stats['elapsed']:.2f} s, {stats['retries']} slices again")


if __name__ == "__main__":
    main()
