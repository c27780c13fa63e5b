"""Weights as views of one buffer a block."""

from collections.abc import Sequence

from trainer_plugins.compat.native.addresses import ExpectedAddresses
from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.hooks import saved_hooks
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.layout import Block, Layout
from trainer_plugins.weights.separate_weights import SeparateWeights


class FlatWeights(SeparateWeights):
    """Blocks are joined and parted one at a time, so that the weights never exist twice."""

    def __init__(self, params: Sequence[Tensor], layout: Layout, link: Link) -> None:
        self._expected = ExpectedAddresses(params, of_gradients=False)
        super().__init__(params, link)
        saved_hooks.watch()
        self.layout = layout
        self._buffers = [self._join(block) for block in layout.blocks]
        self._column = Blocks(self._buffers, whole=True)
        self._remember()

    def check(self) -> None:
        if not self._expected.hold():
            super().check()

    def release(self) -> None:
        """Gives each parameter memory of its own, by way of the host: the device may have no room for a block."""
        for index, block in enumerate(self.layout.blocks):
            self._part(index, block)

    def _remember(self) -> None:
        super()._remember()
        self._expected.set(self._addresses)

    def _adopt(self, index: int, param: Tensor) -> None:
        self._move_into(self._buffers[self.layout.places[index].block], index)

    def _join(self, block: Block) -> Tensor:
        first = self.params[block.params[0]]
        if tensors.count(first) == block.size:
            return tensors.flat(first)
        buffer = self._link.zeros(block.size, self.column.dtype)
        for index in block.params:
            self._move_into(buffer, index)
        return buffer

    def _move_into(self, buffer: Tensor, index: int) -> None:
        param, place = self.params[index], self.layout.places[index]
        home = tensors.view(buffer, place.start, place.length)
        self._link.copy(home, tensors.contiguous(param))
        tensors.replace_memory(param, home)

    def _part(self, index: int, block: Block) -> None:
        params = [self.params[number] for number in block.params]
        self._buffers[index] = None
        if tensors.count(params[0]) == block.size:
            return
        for param in params:
            tensors.replace_memory(param, self._link.to_host(tensors.contiguous(param)))
        for param in params:
            own = self._link.zeros(tensors.count(param), tensors.dtype_name(param.dtype))
            self._link.copy(own, param)
            tensors.replace_memory(param, own)
