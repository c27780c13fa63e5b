"""The inputs that non-reentrant `recompute` keeps for its second forward pass.

Note [Inputs of recompute]
They lie in a tuple of `recompute`'s own, which no hook sees, and at one a layer they are all that a recomputed model
keeps. We cannot replace the tuple's items, so a tensor that nothing else refers to gives its memory to the stash and
stays in the tuple, empty. It is filled just before its layer runs again, and emptied when the next layer's turn comes,
since the graph would keep it until the pass has ended.
"""

import sys

from trainer_plugins.compat.native import references
from trainer_plugins.compat.paddle import tensors
from trainer_plugins.hooks import saved_tensors
from trainer_plugins.hooks.saved_hooks import Arguments
from trainer_plugins.runtime.stash import Saved, Stash, is_worth_sending


class Inputs:
    """Those of one call of `recompute`."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        self.saves: dict[int, Saved] = {}  # of the tensors that have been emptied, by position


class RecomputedInputs:
    """Those of one forward pass."""

    def __init__(self, stash: Stash) -> None:
        self._stash = stash
        self._on_device: dict[int, tuple[Inputs, int]] = {}  # by the tensor's `id`
        self._filled: Inputs | None = None

    def add(self, arguments: Arguments) -> Inputs:
        inputs = Inputs(arguments)
        for position, value in enumerate(arguments):
            if is_worth_sending(value):
                self._on_device.setdefault(id(value), (inputs, position))
        return inputs

    def send_unused(self) -> None:
        for identity, (inputs, position) in list(self._on_device.items()):
            if self._is_alone(inputs.arguments, position):
                del self._on_device[identity]
                inputs.saves[position] = self._stash.save(inputs.arguments[position])
                saved_tensors.empty(inputs.arguments[position])

    def end_forward(self) -> None:
        self._on_device.clear()

    def fill(self, inputs: Inputs) -> None:
        if self._filled is inputs:
            return
        earlier, self._filled = self._filled, None
        for position in earlier.saves if earlier else ():
            if earlier and self._is_alone(earlier.arguments, position):
                saved_tensors.empty(earlier.arguments[position])
        for position, saved in inputs.saves.items():
            if not tensors.has_memory(inputs.arguments[position]):
                tensors.share(inputs.arguments[position], self._stash.read(saved))
        self._filled = inputs

    def _is_alone(self, arguments: Arguments, position: int) -> bool:
        """Whether nothing but the tuple and the stash refers to that tensor."""
        if sys.getrefcount(arguments[position]) > 2:
            return False
        return references.owners_of_tensor(arguments[position]) == 1 + self._stash.watches(arguments[position])
