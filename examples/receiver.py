"""The peer of the C and Rust examples: prints its address, and checks the pages that they send."""

import sys

import numpy as np

import pyxfer

PAGES, PAGE_BYTES = 64, 4096


def main() -> int:
    pool = np.zeros((2 * PAGES, PAGE_BYTES), np.uint8)
    with pyxfer.Engine("receiver") as engine:
        engine.register(pool, "kv")
        print(engine.address, flush=True)
        notification = engine.next_notification(timeout=300)
        if notification is None:
            sys.exit("nobody came")
        wanted = np.zeros_like(pool)
        sent = np.arange(PAGES * PAGE_BYTES) % 251
        wanted[np.arange(PAGES) * 37 % (2 * PAGES)] = sent.reshape(PAGES, PAGE_BYTES)
        same = np.array_equal(pool, wanted)
        print(f"{PAGES} pages from {notification.sender} {'verified' if same else 'DIFFER'}")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
