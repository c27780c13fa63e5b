"""Lets a group leave the device although the graph has saved views of its tensors.

Note [Saved views]
A layer of packed experts multiplies by `self.weight[e]`, and the product saves that view, which keeps the memory of the
whole group until the backward pass. So our hooks on saved tensors keep only where the view lies in its weight, and make
it anew when its node runs. Those hooks cost Python for every tensor that the layer saves. They are therefore put around
a kind of layer only after one of that kind has left such a view behind.
"""

from collections.abc import Collection

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.groups.group import Group
from trainer_plugins.groups.registry import Groups
from trainer_plugins.hooks import saved_tensors
from trainer_plugins.hooks.saved_hooks import Saver
from trainer_plugins.hooks.saved_tensors import Form, Packed
from trainer_plugins.runtime.fetcher import Fetcher


class SavedViews(Saver):
    def __init__(self, groups: Groups, fetcher: Fetcher, used: Collection[Group]) -> None:
        """`used` are the groups of the running layer."""
        self._groups, self._fetcher, self._used = groups, fetcher, used

    def pack(self, tensor: Tensor, *, is_checked: bool) -> Packed | None:
        if not (tensor.is_dense() and tensors.has_memory(tensor)):
            return None
        for weight in [weight for group in self._used for weight in group.tensors]:
            if weight.dtype == tensor.dtype and weight.is_dense() and Tensor._is_shared_buffer_with(weight, tensor):
                form, whole = saved_tensors.form_of(tensor), saved_tensors.form_of(tensors.alias(weight))
                if whole.strides is None and whole.start <= form.start and form.stop <= whole.stop:
                    return _View(self, weight, form.shifted(-whole.start), tensor, is_checked=is_checked)
        return None

    def fetch(self, weight: Tensor) -> None:
        """Its layer's backward pass has nearly always done so already."""
        if (group := self._groups.by_tensor.get(id(weight))) and not group.is_present:
            self._fetcher.for_pass([group], backward=True)


class _View(Packed):
    def __init__(self, views: SavedViews, weight: Tensor, form: Form, view: Tensor, *, is_checked: bool) -> None:
        self._views, self._weight, self._form, self._stop_gradient = views, weight, form, view.stop_gradient
        self._version = saved_tensors.version_of(weight) if is_checked else None

    def read(self) -> Tensor:
        if self._version is not None:
            saved_tensors.check_unchanged(self._form.shape, self._version, saved_tensors.version_of(self._weight))
        self._views.fetch(self._weight)
        view = saved_tensors.in_form(tensors.flat(self._weight), self._form)
        view.stop_gradient = self._stop_gradient
        return view
