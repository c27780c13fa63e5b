"""A forked rank is like one that was started anew, and no server outlives its owner."""

import psutil
import pytest

from tests import emulated_device as emu
from tests.processes import forks


def run(code, timeout=120):
    """`timeit` is a module that runs the code on its command line."""
    return emu.run_ranks(2, ["-m", "timeit", "-n1", "-r1", code], timeout, device="cpu", start=forks.start)


def test_each_job_has_its_own_addresses_and_each_rank_its_own_hashes():
    code = """
import atexit, os, paddle
known = paddle.distributed.parallel._get_global_parallel_env()
assert known.current_endpoint == os.environ["PADDLE_CURRENT_ENDPOINT"]
atexit.register(print, known.rank, hash("text"))
"""
    for _ in range(2):
        ended = run(code)
        assert [rank.returncode for rank in ended] == [0, 0], ended
        ranks, hashes = zip(*(rank.stdout.split()[-2:] for rank in ended), strict=True)
        assert ranks == ("0", "1")
        assert hashes[0] != hashes[1]


@pytest.mark.parametrize(("code", "expected"), [("raise KeyError", 1), ("import os; os.kill(os.getpid(), 15)", -15)])
def test_a_failure_is_reported(code, expected):
    assert [rank.returncode for rank in run(code)] == [expected, expected]


def test_a_rank_past_its_time_limit_is_killed():
    for rank in run("import time; time.sleep(600)", timeout=0.2):
        assert rank.returncode == -9
        assert "time limit" in rank.stderr


def test_a_server_ends_with_its_owner():
    before = set(psutil.Process().children())
    with forks.servers():
        (ended,) = emu.run_ranks(1, ["-m", "this"], 120, device="cpu", start=forks.start)
        assert ended.returncode == 0, ended.stderr
        (server,) = set(psutil.Process().children()) - before
    assert server.wait(timeout=30) == 0
