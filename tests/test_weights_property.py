"""Any sharding, strides and types give the bytes that slicing and casting the full tensors do."""

import pytest
import weights_cases

SEEDS = range(10)


@pytest.mark.timeout(300)
def test_random_models_are_updated_and_fetched(make_child):
    first, second = (make_child(env={"OMP_NUM_THREADS": "1"}) for _ in range(2))
    for seed in SEEDS:
        weights_cases.run(seed, first, second, "cpu", {"transports": ["tcp", "shm"][seed % 2]})
