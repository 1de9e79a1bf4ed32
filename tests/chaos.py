"""Processes transfer, cancel, revoke, freeze and die at random, while a model checks every byte.

The test runs in rounds. Each allows a few kinds of fault, and only the errors that those explain.
The seed fixes the choices, but not the timing. docs/testing.md says what is checked.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import socket
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from proof import chaos_node as inside
from proof.chaos_cast import NEVER_KILLED, PEER_TIMEOUT, SETTINGS, Host, Move, Request
from proof.chaos_model import REGIONS, Cargo, Shape

import pyxfer
from harness import KIB, MIB, PATIENCE, eventually

DEADLINE, LATENESS = 20, 5
STEPS_IN_A_ROUND = 120
HEAP_SLACK, RESIDENT_SLACK = 256 * KIB, 24 * MIB

LOST = (pyxfer.PeerLostError, pyxfer.RefusedError, pyxfer.NoPathError)
REVOKED = (pyxfer.RevokedError, pyxfer.StaleError)
# Each kind of fault is a method of Chaos, and explains these errors.
FAULTS = {
    "hurry": (pyxfer.TimedOutError,),
    "cancel": (pyxfer.CancelledError,),
    "revoke": (pyxfer.RevokedError,),
    "unregister": REVOKED,
    "disconnect": (*LOST, pyxfer.CancelledError),
    "close_peer": (*LOST, pyxfer.CancelledError),
    "cut": LOST,
    "freeze": LOST,
    "restart": LOST + REVOKED,
}


class Chaos:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.hosts = [Host(number, self.random) for number in range(len(SETTINGS))]
        self.keys = itertools.count(1)
        self.tally, self.history = collections.Counter(), collections.deque(maxlen=60)
        self.moves, self.requests, self.faults, self.errors = {}, [], [], []
        self.last_stall = 0

    def note(self, event, *details):
        self.tally[event] += 1
        self.history.append((time.monotonic(), event, *details))

    def awake(self):
        return [host for host in self.hosts if host.frozen_until is None]

    def pick(self, choices):
        choices = list(choices)
        return self.random.choice(choices) if choices else None

    def timeout(self):
        hurries = "hurry" in self.faults and self.random.random() < 0.3
        return 10 ** self.random.uniform(-4, -1.3) if hurries else DEADLINE

    # ------------------------------------------------------------------------------ the traffic

    def transfer(self, initiator=None, target=None, request=None, **options):
        initiator = initiator or self.pick(self.awake())
        target = target or self.pick(host for host in self.hosts if host is not initiator)
        count = min(
            self.random.choice([1, 1, 2]), *(len(h.arena.free) for h in (initiator, target))
        )
        if not count:
            return None
        writes = request.writes if request else self.random.random() < 0.6
        shape = Shape.draw(self.random, initiator.arena.take(count), target.arena.take(count))
        arenas = (initiator.arena, target.arena)[:: 1 if writes else -1]
        move = Move(next(self.keys), initiator, target, Cargo(shape, writes, *arenas), request)
        move.notifies = self.random.random() < 0.3
        self.moves[move.key] = move
        self.submit(move, options)
        return move

    def submit(self, move, options):
        target, shape = move.target, move.cargo.shape
        handles = [target.handles[slot.region] for slot in shape.remote]
        stale = target.stale_handles.get(shape.remote[-1].region)
        if stale and "unregister" in self.faults and self.random.random() < 0.1:
            handles[-1], move.is_stale = stale, True
        options["timeout"] = self.timeout()
        if move.notifies:
            options["notify"] = b"%d" % move.key
        if move.request:
            options["request"] = move.request.key
        self.note(
            "write" if move.cargo.writes else "read",
            move.key,
            move.initiator.name,
            target.name,
            options,
        )
        move.initiator.node.call(
            inside.submit, move.key, target.address, move.cargo.writes, shape, handles, options
        )
        move.due, move.outcome = time.monotonic() + options["timeout"], None
        move.initiator.work[move.key] = move

    def advance_request(self):
        """Plan a request, send its next part, or expect it."""
        request = self.pick(r for r in self.requests if self.can_advance(r))
        if request is None:
            receiver = self.pick(self.hosts)
            others = [host for host in self.hosts if host is not receiver]
            senders = self.random.sample(others, self.random.choice([1, 1, 2]))
            parts = [(s, more) for s in senders for more in [True] * self.random.randrange(3)]
            parts += [(sender, False) for sender in senders]
            writes = self.random.random() < 0.8
            self.requests.append(
                Request(next(self.keys), receiver, writes, len(senders), parts, [])
            )
        elif not request.is_expected and (not request.unsent or self.random.random() < 0.4):
            self.expect(request)
        elif request.unsent and request.unsent[0][0] in self.awake():
            self.send_part(request)

    def send_part(self, request):
        sender, more = request.unsent[0]
        if move := self.transfer(sender, request.receiver, request, more=more):
            request.moves.append(move)
            del request.unsent[0]

    @staticmethod
    def can_advance(request):
        return request.outcome is None and (request.unsent or not request.is_expected)

    def expect(self, request):
        if request.receiver not in self.awake():
            return
        for move in request.moves:
            assert not move.cargo.holds_destination or move.cargo.is_untouched(), (
                f"transfer {move.key} moved bytes before its grant"
            )
        timeout = self.timeout()
        self.note("expect", request.key, request.receiver.name, timeout)
        request.receiver.node.call(
            inside.expect, request.key, request.key, request.senders, timeout
        )
        request.is_expected, request.due = True, time.monotonic() + timeout
        request.receiver.work[request.key] = request

    # ------------------------------------------------------------------------------- the checks

    def poll(self, host=None, **what):
        host = host or self.pick(self.awake())
        if not what and host.work:
            what = {"wait": self.pick(host.work)}
        asked = time.monotonic()
        ended, notifications = host.node.call(inside.poll, **what)
        for key in notifications:
            move = self.moves.get(key)
            assert move and move.notifies and not move.notified, f"notification {key} came twice"
            assert move.cargo.is_complete(), f"notification {key} came without its bytes"
            move.notified = True
        for key, (error, retries) in ended.items():
            self.note(type(error).__name__ if error else "success", key, str(error))
            self.tally["success after a retry"] += bool(retries and not error)
            self.finish(host.work.pop(key), error or True)
            if error:
                self.errors.append((key, error))
        for key, work in host.work.items():
            assert asked < max(work.due, self.last_stall) + LATENESS, f"{key} outlived its deadline"

    def finish(self, work, outcome):
        work.outcome = outcome
        if isinstance(work, Request):
            if outcome is True:
                assert not work.unsent, f"request {work.key} arrived before it was sent"
                for move in work.moves:
                    assert move.cargo.is_complete(), f"request {work.key} came without {move.key}"
            self.fence(work.moves)
            return
        cargo = work.cargo
        if work.is_stale and cargo.holds_destination and len(cargo.results) == 1:
            assert cargo.is_untouched(), f"transfer {work.key} moved bytes with a stale handle"
        if outcome is True:
            assert not work.is_stale, f"transfer {work.key} succeeded with a stale handle"
            assert cargo.is_complete(), f"transfer {work.key} succeeded with wrong bytes"
        elif self.is_retried(work, outcome):
            self.note("retry", work.key)
            cargo.try_again()
            self.submit(work, {})
            return
        if outcome is True or not cargo.writes:
            cargo.release_destination()
        cargo.release_source()

    def is_retried(self, move, error):
        """A failed write must not overwrite the next one through the same peer handle."""
        return (
            isinstance(error, pyxfer.TimedOutError | pyxfer.CancelledError | pyxfer.PeerLostError)
            and "close_peer" not in self.faults
            and move.cargo.writes
            and move.cargo.holds_source
            and move.cargo.holds_destination
            and not (move.request or move.notifies or move.is_stale)
            and self.random.random() < 0.5
        )

    @staticmethod
    def fence(moves):
        """The target has fenced these."""
        for move in moves:
            move.cargo.release_destination() if move.cargo.writes else move.cargo.release_source()

    @staticmethod
    def fence_initiator(moves):
        for move in moves:
            move.cargo.release_source() if move.cargo.writes else move.cargo.release_destination()

    # ------------------------------------------------------------------------------- the faults

    def hurry(self):
        self.transfer()  # timeout() does the rest

    def stop(self, kind):
        work = [(h, w) for h in self.awake() for w in h.work.values() if isinstance(w, kind)]
        if work:
            host, work = self.random.choice(work[-2:] + work)
            self.note("stop", work.key)
            self.poll(host, stop=work.key)

    def cancel(self):
        self.stop(Move)

    def revoke(self):
        self.stop(Request)

    def busy_host(self, choices):
        """Most often an end of the newest transfer, which is the likeliest to be under way."""
        newest = next(reversed(self.moves.values()), None)
        ends = [newest.initiator, newest.target] * 3 if newest else []
        return self.pick(host for host in self.hosts + ends if host in choices)

    def unregister(self):
        host, index = self.busy_host(self.awake()), self.random.randrange(REGIONS)
        newest = next(reversed(self.moves.values()), None)
        if newest and host in (newest.initiator, newest.target):
            shape = newest.cargo.shape
            index = (shape.local if host is newest.initiator else shape.remote)[0].region
        self.note("unregister", host.name, index)
        host.node.call(inside.unregister, index)

        def lies_in_it(slots):
            return all(slot.region == index for slot in slots)

        moves = self.moves.values()
        self.fence([m for m in moves if m.target is host and lies_in_it(m.cargo.shape.remote)])
        self.fence_initiator(
            [m for m in moves if m.initiator is host and lies_in_it(m.cargo.shape.local)]
        )
        host.stale_handles[index] = host.handles[index]
        host.register(index)

    def disconnect(self, host=None, other=None):
        host = host or self.busy_host(self.awake())
        other = other or self.busy_host([h for h in self.hosts if h is not host])
        # One that has not begun may yet make a new connection, and so may a retry.
        begun = [
            move
            for move in self.moves.values()
            if (move.initiator, move.target) == (other, host)
            and move.cargo.holds_destination
            and (move.outcome or (len(move.cargo.results) == 1 and not move.cargo.is_untouched()))
        ]
        self.note("disconnect", host.name, other.name)
        host.node.call(inside.disconnect, other.name)
        self.fence(begun)

    def close_peer(self):
        host = self.busy_host(self.awake())
        other = self.busy_host([h for h in self.hosts if h is not host])
        self.note("close_peer", host.name, other.name)
        host.node.call(inside.close_peer, other.address)
        self.abandon_requests(host)
        self.poll(host)
        assert not any(isinstance(w, Move) and w.target is other for w in host.work.values())

    def cut(self):
        host = self.busy_host(self.awake())
        self.note("cut", host.name)
        how = self.random.choice([socket.SHUT_RDWR, socket.SHUT_WR])
        host.node.call(inside.cut, self.random.random(), self.random.choice([0.2, 0.5]), how)

    def freeze(self):
        if len(self.awake()) > 2:
            host = self.busy_host(self.awake())
            self.note("freeze", host.name)
            self.hold(host, 1.5 * PEER_TIMEOUT if self.random.random() < 0.03 else 0.04)

    def interleave(self):
        """Catch a transfer half done: its two ends run only by turns, and then a fault comes."""
        if len(self.awake()) < len(self.hosts):
            return
        ends = self.random.sample(self.hosts, 2)
        request = None
        if self.random.random() < 0.5:
            writes = self.random.random() < 0.8
            request = Request(next(self.keys), ends[1], writes, 1, [(ends[0], False)], [])
            self.requests.append(request)
            self.expect(request)
        self.note("interleave")
        self.hold(ends[1])
        self.send_part(request) if request else self.transfer(*ends)
        for _ in range(self.random.randrange(7)):
            self.hold(ends[0])
            self.let_go(ends[1])
            time.sleep(0.0005)
            ends.reverse()
        self.inject_fault()
        if ends[1].frozen_until is not None:
            self.let_go(ends[1])

    @staticmethod
    def hold(host, seconds=0):
        host.node.freeze()
        host.frozen_until = time.monotonic() + seconds

    @staticmethod
    def let_go(host):
        host.node.thaw()
        host.frozen_until = None

    def inject_fault(self):
        getattr(self, self.pick(self.faults))()

    def thaw(self):
        for host in self.hosts:
            if host.frozen_until is not None and host.frozen_until < time.monotonic():
                self.note("thaw", host.name)
                self.let_go(host)

    def restart(self):
        if self.random.random() > 0.1:
            return  # it takes as long as hundreds of other steps
        host = self.busy_host(self.hosts[NEVER_KILLED:])
        self.note("restart", host.name)
        host.node.kill()
        host.node.close()
        host.frozen_until = None
        for move in self.moves.values():
            move.notified |= move.target is host and move.notifies  # unread ones died with it
        self.fence([move for move in self.moves.values() if move.target is host])
        while host.work:
            self.finish(host.work.popitem()[1], RuntimeError("killed"))
        self.abandon_requests(host)
        host.start()

    def abandon_requests(self, sender):
        """A request's parts from one sender go through one peer handle."""
        for request in self.requests:
            if any(host is sender for host, _ in request.unsent):
                request.unsent = [(None, False)]

    # ------------------------------------------------------------------------------- the rounds

    def step(self, action):
        started = time.monotonic()
        self.thaw()
        action()
        # On a starved machine, processes really do fall silent and miss deadlines.
        if time.monotonic() - started > PEER_TIMEOUT / 2:
            self.note("stall")
            self.last_stall = time.monotonic()

    def wind_down(self):
        """Wait for all that can still end, and stop the rest."""
        for request in self.requests:
            if not request.is_expected:
                self.expect(request)
                continue
            has_failed = any(move.outcome not in (None, True) for move in request.moves)
            is_sent = all(move.outcome for move in request.moves)
            if request.outcome is None and is_sent and (has_failed or request.unsent):
                self.give_up(request.receiver, request)
            for move in request.moves:
                if request.outcome not in (None, True) and move.outcome is None:
                    self.give_up(move.initiator, move)
        for host in self.awake():
            self.poll(host)

    def give_up(self, host, work):
        if host in self.awake():
            self.poll(host, stop=work.key)
            self.errors = [(key, error) for key, error in self.errors if key != work.key]

    def check_errors(self, started):
        allowed = tuple(error for fault in self.faults for error in FAULTS[fault])
        if self.last_stall > started - PEER_TIMEOUT:
            allowed += (*LOST, pyxfer.TimedOutError)
        for key, error in self.errors:
            is_part = key not in self.moves or self.moves[key].request
            # One part's failure ends the request for the others.
            follows = is_part and isinstance(error, pyxfer.SenderFailedError | pyxfer.RevokedError)
            assert isinstance(error, allowed) or follows, f"{key} failed for no reason: {error!r}"

    def play_round(self):
        started = time.monotonic()
        self.faults = self.random.sample(list(FAULTS), self.random.choice([1, 1, 2, 3, 9]))
        self.note("round", self.faults)
        traffic = [self.transfer] * 3 + [self.advance_request] * 3 + [self.poll] * 6
        traffic += [self.interleave] * 2
        for _ in range(STEPS_IN_A_ROUND):
            self.step(self.pick(traffic))
            if self.random.random() < 0.1:
                self.step(self.inject_fault)
        while len(self.awake()) < len(self.hosts) or any(host.work for host in self.hosts):
            self.step(self.wind_down)
        for host in self.hosts:
            self.poll(host)
        self.check_errors(started)
        for move in self.moves.values():
            assert move.notified or not move.notifies or move.outcome is not True, (
                f"transfer {move.key} succeeded, but its notification never came"
            )
        self.come_to_rest()

    def come_to_rest(self):
        """All must still reach each other; and with no connections, hold nothing for them."""
        for host, other in itertools.permutations(self.hosts, 2):
            eventually(lambda: host.node.call(inside.reaches, other.address))  # noqa: B023
        for move in self.moves.values():
            if move.cargo.holds_destination:
                self.disconnect(move.target, move.initiator)
        for host in self.hosts:
            host.node.call(inside.hang_up)
        for host in self.hosts:
            with contextlib.suppress(AssertionError):
                eventually(lambda: host.resources() == host.idle, PATIENCE / 4)  # noqa: B023
            assert host.resources() == host.idle, f"{host.name} holds {host.resources()}"
            for key in host.node.call(inside.poll)[1]:  # of transfers that failed
                assert not self.moves[key].notified and self.moves[key].cargo.is_complete()
            host.arena.audit()
        self.moves, self.requests, self.errors = {}, [], []

    def run(self, seconds):
        end, survivors = time.monotonic() + seconds, self.hosts[:NEVER_KILLED]
        self.play_round()  # after which Python and NumPy have loaded all that they need
        before = [host.node.call(inside.memory) for host in survivors]
        while time.monotonic() < end:
            self.play_round()
        for host, (heap, resident) in zip(survivors, before, strict=True):
            now = host.node.call(inside.memory)
            print(
                f"{host.name}: {host.resources()} as at the start; heap {heap >> 10} -> "
                f"{now[0] >> 10} KiB; resident {resident >> 10} -> {now[1] >> 10} KiB"
            )
            if "LD_PRELOAD" not in os.environ:  # a sanitizer keeps what is freed
                assert now[0] < heap + HEAP_SLACK and now[1] < resident + RESIDENT_SLACK
        assert self.tally["success"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--seed", type=int, default=random.getrandbits(32))
    arguments = parser.parse_args()
    print(f"seed {arguments.seed}", flush=True)
    chaos = Chaos(arguments.seed)
    with contextlib.ExitStack() as stack:
        for host in chaos.hosts:
            host.start()
            stack.callback(lambda host=host: host.node.close())
        try:
            chaos.run(arguments.seconds)
        except BaseException:
            print(f"The last events, with the faults {chaos.faults}:")
            for when, *event in chaos.history:
                print(f"{when:.4f}", *event)
            raise
    print(", ".join(f"{event} {count}" for event, count in sorted(chaos.tally.items())))


if __name__ == "__main__":
    main()
