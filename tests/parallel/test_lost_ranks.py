"""Real processes on loopback, some of which die or are late. They need no Paddle, so they are forked."""

import multiprocessing
import os
import signal
import socket
import time
from contextlib import ExitStack

import pytest

from trainer_plugins.parallel import losses
from trainer_plugins.parallel.channel import Channel

MEMBERS = (4, 5, 6, 7)  # a group that is not the whole job
SHORT, LONG = 1, 600


def run(behave, before_joining=lambda rank, address: address, without=(), limit=60):
    """What `behave(rank, channel)` gives or raises on each rank but those `without` an outcome."""
    context = multiprocessing.get_context("fork")
    addresses, outcomes = context.SimpleQueue(), context.Queue()

    def main(rank):
        def share(address):
            for _ in MEMBERS[1:] if address else ():
                addresses.put(address)
            return before_joining(rank, address or addresses.get())

        os.environ.update(PADDLE_CURRENT_ENDPOINT="127.0.0.1:0", PADDLE_PG_TIMEOUT=str(1000 * limit))
        try:
            outcomes.put((rank, behave(rank, Channel(MEMBERS, rank, share))))
        except losses.LostRank as error:
            outcomes.put((rank, str(error)))

    processes = [context.Process(target=main, args=[rank]) for rank in MEMBERS]
    try:
        for process in processes:
            process.start()
        return dict(outcomes.get(timeout=30) for rank in MEMBERS if rank not in without)
    finally:
        for process in processes:
            process.kill()
            process.join()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def assert_all_say(outcomes, text):
    assert all(text in outcome for outcome in outcomes.values()), outcomes


def test_long_messages_and_a_wait_within_the_limit():
    def behave(rank, channel):
        time.sleep(0.3 * (rank == 4))
        sizes = [len(text) for text in channel.all_gather(b"x" * rank * 2**21, 20)]
        return sizes, [channel.all_gather((turn, rank), 20) for turn in range(50)]

    expected = [rank * 2**21 for rank in MEMBERS], [[(turn, rank) for rank in MEMBERS] for turn in range(50)]
    assert run(behave) == dict.fromkeys(MEMBERS, expected)


@pytest.mark.parametrize("dead", [4, 7])
def test_a_dead_rank_stops_the_others_at_once(dead):
    """Even while they wait for a slow one, and though a child of the dead one lives on."""
    reader, writer = os.pipe()

    def behave(rank, channel):
        if rank == dead:
            if not os.fork():
                os.close(writer)
                os.read(reader, 1)  # until the test ends
                os._exit(0)
            time.sleep(0.2)
            die()
        time.sleep(LONG * (rank == 5))
        return channel.all_gather(rank, LONG)

    with open(reader), open(writer, "w"):
        assert_all_say(run(behave, without=[dead, 5]), f"rank {dead} has ended")


@pytest.mark.parametrize(
    ("late", "impatient", "text"),
    [([4], MEMBERS, "rank 4"), ([5, 7], [4], "ranks 5, 7"), ([6], [5], "rank 6")],
    ids=["the hub", "the hub runs out of time", "another runs out of time"],
)
def test_a_late_rank_is_named_by_all(late, impatient, text):
    """Also by itself, when it comes: it must not start a collective that the others have given up."""

    def behave(rank, channel):
        time.sleep(3 * SHORT * (rank in late))
        return channel.all_gather(rank, SHORT if rank in impatient else LONG)

    assert_all_say(run(behave), f"{text} did not answer in 1 s. If it only has long work of its own, raise PADDLE_PG")


@pytest.mark.parametrize("leaving", [4, 6])
def test_a_rank_that_leaves_is_not_taken_for_dead(leaving):
    def behave(rank, channel):
        if rank == leaving:
            channel.close()
        return channel.all_gather(rank, LONG)

    assert_all_say(run(behave), f"rank {leaving} has failed and left the run")


def test_a_rank_that_never_connects_is_named():
    outcomes = run(None, lambda rank, address: die() if rank == 6 else address, without=[6], limit=SHORT)
    assert_all_say(outcomes, "rank 6 did not connect to the first rank in 1 s")


@pytest.mark.parametrize("fate", [die, lambda: time.sleep(LONG)], ids=["dies", "hangs"])
def test_a_hub_that_never_answers_is_named(fate):
    outcomes = run(None, lambda rank, address: fate() if rank == 4 else address, without=[4], limit=SHORT)
    assert_all_say(outcomes, "cannot reach rank 4 at 127.0.0.1:")


def test_callers_that_are_no_ranks_are_left_out_and_hold_nobody_up():
    def call_first(rank, address):
        for greeting in (b"", b"GET /", rank.to_bytes(4, "big") + bytes(32)) if rank == 5 else ():
            callers.enter_context(socket.create_connection(address[:2], 10)).sendall(greeting)
        return address

    with ExitStack() as callers:
        assert run(lambda rank, channel: channel.all_gather(rank, 20), call_first) == {r: [*MEMBERS] for r in MEMBERS}


@pytest.mark.parametrize("text", ["0", "-5", "1h", ""])
def test_a_limit_that_is_no_duration_is_refused(monkeypatch, text):
    monkeypatch.setenv("PADDLE_PG_TIMEOUT", text)
    with pytest.raises(ValueError, match="positive whole number of milliseconds"):
        losses.time_limit()
