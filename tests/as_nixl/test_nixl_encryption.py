"""Agents under PYXFER_ENCRYPT, with their own secrets or the cluster's."""

import numpy as np
import pytest
from test_encryption import ENCRYPTED, NOTE, rails

from harness import MIB


@pytest.mark.parametrize("secret", ["", "correct-horse-battery-staple"])
def test_one_agent_with_the_setting_encrypts_both_ways(monkeypatch, make_side, secret):
    monkeypatch.setenv("PYXFER_TRANSPORTS", "tcp")
    monkeypatch.setenv("PYXFER_SECRET", secret)
    a = make_side("a", 1)
    monkeypatch.setenv("PYXFER_ENCRYPT", "yes")
    b = make_side("b", 2)
    of_a, of_b = a.offer(), b.offer()
    a.agent.add_remote_agent(of_b), b.agent.add_remote_agent(of_a)
    a.run(a.make("WRITE", b, 0, MIB, notification=NOTE))
    b.run(b.make("READ", a, MIB, MIB))
    assert np.array_equal(a.pool[: 2 * MIB], b.pool[: 2 * MIB])
    assert b.notifications(1, "a") == [NOTE]
    for side in a, b:
        assert {rail["detail"] for rail in rails(side.engine) if rail["state"] == "up"} == {
            ENCRYPTED
        }
