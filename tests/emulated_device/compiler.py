"""Compiles the plugin against the installed Paddle."""

import fcntl
import hashlib
import importlib.util
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
LIBRARY_NAME = "libemulated_device.so"

_SOURCES = Path(__file__).resolve().parent / "plugin"
_BUILDS = REPOSITORY / "build" / "emulated_device"
_FLAGS = ["-std=c++17", "-O2", "-ftree-vectorize", "-Wall", "-fPIC", "-DPADDLE_WITH_CUSTOM_DEVICE"]


def build() -> Path:
    """Returns the folder that holds the plugin, compiling it if the sources or Paddle have changed."""
    paddle = Path(importlib.util.find_spec("paddle").origin).resolve().parent
    folder = _BUILDS / _fingerprint(paddle)
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / LIBRARY_NAME).exists():
            _compile(paddle, folder / LIBRARY_NAME)
    return folder


def _fingerprint(paddle: Path) -> str:
    digest = hashlib.sha256(str(paddle).encode())
    for path in [paddle / "version" / "__init__.py", Path(__file__), *sorted(_SOURCES.iterdir())]:
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def _compile(paddle: Path, library: Path) -> None:
    # The library gets its place only when it is whole, so an interrupted build is never taken for a finished one.
    with tempfile.TemporaryDirectory(dir=_BUILDS) as scratch:

        def compile_source(source: Path) -> Path:
            output = Path(scratch, source.stem + ".o")
            _run_compiler(*_FLAGS, "-isystem", paddle / "include", "-c", source, "-o", output)
            return output

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(compile_source, sorted(_SOURCES.glob("*.cc"))))
        libraries = paddle / "libs"
        linked = Path(scratch, library.name)
        # PaddleNLP asks for the custom operators by the bare file name, which finds a loaded library by its soname.
        linking = [f"-L{libraries}", "-lphi_core", "-lcommon", f"-Wl,-rpath,{libraries}", f"-Wl,-soname,{library.name}"]
        _run_compiler("-shared", *objects, *linking, "-o", linked)
        linked.rename(library)


def _run_compiler(*arguments: str | Path) -> None:
    subprocess.run(["g++", *arguments], check=True)
