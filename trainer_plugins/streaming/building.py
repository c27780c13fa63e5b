"""`on_host`: builds or loads a model that never lies whole on the device."""

from collections.abc import Iterator
from contextlib import contextmanager

from trainer_plugins.checkpoint import loaders
from trainer_plugins.compat.paddle import optimizers
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.streaming import pretrained
from trainer_plugins.streaming.construction import Constructions

_open: list[Constructions] = []  # of the outermost block. Under `run`, a script's own lies inside another


@contextmanager
def on_host() -> Iterator[None]:
    """Models that are built or loaded inside keep their weights off the device, and run a layer at a time.

    Each tensor is drawn on the device before it moves, so the weights and the random generator end up as they would
    without it. Matrices that `from_pretrained` takes from safetensors files stay in those files, and the others go to
    host memory. What `paddle.load` reads inside stays on the host too. Models built on the CPU stay plain.

    Example:
        with trainer_plugins.on_host():
            model = AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")

    Raises:
        MemoryError: One tensor is too large for the device, or all of them for the host.
        OSError: A file of weights is truncated or damaged.
    """
    constructions, patches = _open[0] if _open else Constructions(), Patches()
    with patches:
        if not _open:
            _open.append(constructions)
            patches.also(_open.clear)
            patches.wrap(optimizers.current_block(), "create_parameter", constructions.create_parameter)
            loaders.read_to_host(patches)
            pretrained.leave_in_files(constructions, patches)
        yield
    constructions.finish()
