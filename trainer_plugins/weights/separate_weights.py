"""Each parameter in the memory that Paddle gave it."""

from collections.abc import Sequence

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.memory.columns import Column, Separate
from trainer_plugins.memory.link import Link
from trainer_plugins.weights.weights import Weights, check_place


class SeparateWeights(Weights):
    def __init__(self, params: Sequence[Tensor], link: Link) -> None:
        self.params, self._link = params, link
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
        """Finds the parameters that other code has given new memory. See Note [Replaced tensors]."""
        found = list(map(Tensor.data_ptr, self.params))
        if found == self._addresses:
            return
        for index, param in enumerate(self.params):
            if found[index] != self._addresses[index]:
                tensors.check_form(param, self._forms[index])
                check_place(param, on_host=not self._link.remote)
                self._adopt(index, param)
        self._remember()

    def _adopt(self, index: int, param: Tensor) -> None:
        """Makes the parameter's new values those of `column`."""
        tensors.make_contiguous([param])

    def _remember(self) -> None:
        self._addresses = list(map(Tensor.data_ptr, self.params))
