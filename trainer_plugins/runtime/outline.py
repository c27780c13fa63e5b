"""A model's layers, the tensors that each uses, and the repeated blocks that they lie in."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from paddle.nn import Layer

from trainer_plugins.compat.paddle import layers
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.planning.groups import Scopes
from trainer_plugins.runtime.waves import Place

_FEWEST_EXPERTS = 4


class Outline:
    """A *repeated block* is an item of a `LayerList` or a `Sequential`. Where they nest, the innermost counts.

    It refers to the model's tensors, and so is for the moment: see Note [Borrowed groups].
    """

    def __init__(self, roots: Iterable[Layer]) -> None:
        trees = [layers.eager_layers(root) for root in roots]
        self.layers = list(dict.fromkeys(layer for tree in trees for layer in tree))
        self.used_by = {layer: layers.used_by(layer) for layer in self.layers}
        self.tensors = list({id(tensor): tensor for used in self.used_by.values() for tensor in used}.values())
        self._numbers = {layer: number for number, layer in enumerate(self.layers)}
        self._users: dict[int, list[Layer]] = {}  # by the tensor's `id`
        # A layer that LoRA has replaced still has the weight, and is a root of its own. That does not tie the weight.
        for tree in sorted(trees, key=len, reverse=True):
            users: dict[int, list[Layer]] = {}
            for layer in tree:
                for identity in dict.fromkeys(map(id, self.used_by[layer])):
                    users.setdefault(identity, []).append(layer)
            self._users.update({identity: found for identity, found in users.items() if identity not in self._users})
        self._parents: Counter[Layer] = Counter()
        self._in_block: dict[Layer, Scopes] = {}  # of the layers that lie in a repeated block
        self._outermost: dict[Layer, Layer] = {}  # repeated block, of the same layers
        for layer in self.layers:
            self._descend(layer)

    def first_user(self, tensor: Tensor) -> int | None:
        """Its number among `layers`."""
        return self._numbers[users[0]] if (users := self._users.get(id(tensor))) else None

    def place(self, layer: Layer) -> Place:
        return Place(self._numbers[self._outermost.get(layer, layer)], self._numbers[layer])

    def users(self, tensor: Tensor) -> list[Layer]:
        return self._users.get(id(tensor), [])

    def is_tied(self, tensor: Tensor) -> bool:
        return len(self._users.get(id(tensor), ())) > 1

    def is_inner(self, tensor: Tensor) -> bool:
        """Whether one layer of a repeated block uses it, and not the last that has a matrix, which is the output."""
        users = self.users(tensor)
        return len(users) == 1 and users[0] in self._in_block and users[0] is not self._last_with_a_matrix

    @cached_property
    def _last_with_a_matrix(self) -> Layer | None:
        found = [
            layer for layer, used in self.used_by.items() for one in used if one.ndim > 1 and layers.is_parameter(one)
        ]
        return found[-1] if found else None

    def expert_lists(self) -> list[list[Tensor]]:
        """The parameters of each container that is named for experts, or holds many like layers inside a block."""
        found = []
        for parent in self.layers:
            for name, container in () if layers.is_compiled(parent) else parent.named_children():
                items = [] if layers.has_forward(container) else list(container.children())
                are_alike = len(items) >= _FEWEST_EXPERTS and len(set(map(type, items))) == 1
                if items and ("expert" in name or (are_alike and container in self._in_block)):
                    found.append([param for param in container.parameters() if not self.is_tied(param)])
        return found

    def is_shared(self, layer: Layer) -> bool:
        """Whether it is a sublayer of several."""
        return self._parents[layer] > 1

    def scopes(self, tensor: Tensor) -> Scopes:
        """See `planning/groups.py`. A tied tensor has none."""
        users = self._users.get(id(tensor), ())
        if len(users) != 1:
            return ()
        return self._in_block[users[0]] if users[0] in self._in_block else self._own_scope(users[0])

    def _descend(self, parent: Layer) -> None:
        for name, child in () if layers.is_compiled(parent) else parent.named_children():
            self._parents[child] += 1
            if name.isdigit() and layers.has_forward(child):
                self._in_block.setdefault(child, self._own_scope(child))
            elif parent in self._in_block:
                self._in_block.setdefault(child, self._in_block[parent] + self._own_scope(child))
            if child in self._in_block:
                self._outermost.setdefault(child, self._outermost.get(parent, child))

    def _own_scope(self, layer: Layer) -> Scopes:
        return (self._numbers[layer],) if layers.has_forward(layer) else ()
