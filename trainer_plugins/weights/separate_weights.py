"""Each parameter in the memory that Paddle gave it."""

from collections.abc import Sequence

import numpy as np

from trainer_plugins.compat.native.addresses import Addresses
from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.memory.columns import Column, Separate
from trainer_plugins.memory.link import Link
from trainer_plugins.weights.weights import Weights, check_place


class SeparateWeights(Weights):
    def __init__(self, params: Sequence[Tensor], link: Link) -> None:
        self.params, self._link, self._finder = params, link, Addresses(params)
        self._forms = [tensors.form(param) for param in params]
        self._column: Column = Separate(params, tensors.dtype_name(params[0].dtype), on_host=not link.remote)
        for param in params:
            check_place(param, on_host=not link.remote)
        tensors.make_contiguous(params)
        self._remember()

    @property
    def column(self) -> Column:
        return self._column

    def check(self) -> None:
        if len(moved := np.flatnonzero(self._finder.of_values() != self._addresses)):
            for index in moved:
                tensors.check_form(self.params[index], self._forms[index])
                check_place(self.params[index], on_host=not self._link.remote)
                self._adopt(index, self.params[index])
            self._remember()

    def _adopt(self, index: int, param: Tensor) -> None:
        tensors.make_contiguous([param])

    def _remember(self) -> None:
        self._addresses = self._finder.of_values()
