"""Where the weights are."""

from collections.abc import Sequence

from trainer_plugins.compat import tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.storage.columns import Column, Separate
from trainer_plugins.storage.link import Link


class Weights:
    """Each parameter in the memory that Paddle gave it."""

    def __init__(self, params: Sequence[Tensor], link: Link) -> None:
        self.params, self._link = params, link
        self._forms = [_form(param) for param in params]
        self.column: Column = Separate(params, tensors.dtype_name(params[0].dtype), not link.remote)
        for index, param in enumerate(params):
            self._check_form(index, param)
        tensors.make_contiguous(params)
        self._remember()

    def check(self) -> None:
        """Notices parameters whose memory was replaced. Kernels work on raw addresses, so this precedes every step."""
        addresses = list(map(Tensor.data_ptr, self.params))
        if addresses != self._addresses:
            for index, param in enumerate(self.params):
                if addresses[index] != self._addresses[index]:
                    self._check_form(index, param)
                    self._adopt(index, param)
            self._remember()

    def release(self) -> None:
        """Leaves plain parameters behind."""

    def _check_form(self, index: int, param: Tensor) -> None:
        if _form(param) != self._forms[index]:
            raise RuntimeError(
                f"Parameter {param.name} changed from {self._forms[index]} to {_form(param)} during training, so its "
                "optimizer state no longer fits it. Change it before the optimizer is created."
            )
        if tensors.on_host(param) != self.column.on_host:
            raise RuntimeError(
                f"Parameter {param.name} is on {param.place}, which is not the current device. "
                "Call paddle.set_device before the model is created, or move the model there."
            )

    def _adopt(self, index: int, param: Tensor) -> None:
        tensors.make_contiguous([param])

    def _remember(self) -> None:
        self._addresses = list(map(Tensor.data_ptr, self.params))


def _form(param: Tensor) -> str:
    return f"{tensors.dtype_name(param.dtype)}{list(param.shape)}"
