"""Host buffers that values pass through. They belong to the run, so a new layout pins no memory again."""

from collections.abc import Hashable

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.memory import host_memory
from trainer_plugins.memory.host_memory import Copied


class Staging:
    def __init__(self) -> None:
        self._buffers: dict[tuple[Hashable, str], Tensor] = {}

    def buffer(self, role: Hashable, length: int, dtype: str, copied: Copied = Copied.EACH_BUCKET) -> Tensor:
        """At least `length` elements. All who name one `role` share its memory, and so have to take turns."""
        found = self._buffers.get((role, dtype))
        if found is None or tensors.count(found) < length:
            found = self._buffers[role, dtype] = host_memory.zeros([length], dtype, copied)[0]
        return found
