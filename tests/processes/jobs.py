"""Runs many scenarios in one multi-rank job, since starting a rank takes longer than any of them."""

import importlib
import pickle
import sys
import traceback
from pathlib import Path

from tests import emulated_device as emu
from tests.processes import forks


class Job:
    """The results of `module.scenarios(ranks, device)`, a dict of functions that take a shared folder."""

    def __init__(self, module, ranks, device, folder, *argv, timeout=600):
        self.folder = folder
        argv = ["-m", __name__, module, device, folder, *argv]
        self._ended = emu.run_ranks(ranks, argv, timeout, lazy=1, device=device, start=forks.start)
        files = [folder / f"rank{rank}.pickle" for rank in range(ranks)]
        self._results = [pickle.loads(file.read_bytes()) if file.exists() else {} for file in files]

    def __getitem__(self, name):
        """What the scenario returned, on each rank."""
        ends = [f"Status {process.returncode}: {process.stderr[-3000:]}" for process in self._ended]
        assert all(name in results for results in self._results), "\n".join(ends)
        for results in self._results:
            assert not isinstance(results[name], Failure), results[name]
        return [results[name] for results in self._results]

    def of_first_rank(self, name):
        """For a last scenario, which the other ranks do not survive."""
        assert name in self._results[0], self._ended[0].stderr[-3000:]
        assert not isinstance(self._results[0][name], Failure), self._results[0][name]
        return self._results[0][name]


class Failure(str):
    pass


def alone(call, folder, timeout=300):
    """What `call(folder)` returns in a new process, on a device on which nothing has been before."""
    folder.mkdir(parents=True)
    (folder / "call.pickle").write_bytes(pickle.dumps(call))
    return Job(__name__, 1, "npu", folder, timeout=timeout)["alone"][0]


def scenarios(ranks, device):
    return {"alone": lambda folder: pickle.loads((folder.parent / "call.pickle").read_bytes())(folder)}


def main(module, device, folder, *only):
    import paddle

    from tests.processes.jobs import Failure  # under its importable name, for pickle

    rank, ranks = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
    paddle.set_device(device if device == "cpu" else f"{device}:{rank}")
    results = {}
    for name, scenario in importlib.import_module(module).scenarios(ranks, device).items():
        if not only or any(word in name for word in only):
            print("Scenario:", name, file=sys.stderr)
            try:
                results[name] = scenario(Path(folder) / name)
            except Exception:
                results[name] = Failure(traceback.format_exc())
                print(results[name], file=sys.stderr)
            Path(folder, f"rank{rank}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
