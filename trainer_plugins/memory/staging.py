"""Host buffers that values pass through. They belong to the run, so a new layout pins no memory again."""

from collections.abc import Callable, Hashable

from trainer_plugins.compat import tensors
from trainer_plugins.compat.tensors import Tensor


class Staging:
    def __init__(self, allocate: Callable[[int, str], Tensor]) -> None:
        self._allocate = allocate
        self._buffers: dict[tuple[Hashable, str], Tensor] = {}

    def buffer(self, role: Hashable, length: int, dtype: str) -> Tensor:
        """At least `length` elements. All who name one `role` share its memory, and so have to take turns."""
        found = self._buffers.get((role, dtype))
        if found is None or tensors.count(found) < length:
            found = self._buffers[role, dtype] = self._allocate(length, dtype)
        return found
