"""Puts the values of a group's tensors where their `Housing` says: in RAM or in files, exact or rounded."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from trainer_plugins.compat.paddle import layers, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import host_limits, progress
from trainer_plugins.groups import host_copy
from trainer_plugins.groups.host_copy import UNDECIDED, Codes, HostCopy, Housing
from trainer_plugins.memory import filed, rounded
from trainer_plugins.memory.files import UsersFile
from trainer_plugins.memory.pages import Pager
from trainer_plugins.memory.rounded import Form
from trainer_plugins.planning import rounding
from trainer_plugins.planning.depths import CACHED_SHARE

_shared: "WeakValueDictionary[tuple[str, int, bytes], Tensor]" = WeakValueDictionary()  # by type, size and a sample


class NotFinite(ValueError):
    def __init__(self, copy: HostCopy, name: str) -> None:
        self.copy = copy
        super().__init__(
            f"{name} holds NaN or infinity, which --offload_frozen_bits cannot round. The weights are damaged, or "
            f"too large for {copy.dtype}: load sound ones, or a wider type."
        )


def arrange(copies: Sequence[HostCopy]) -> None:
    """They have one type and one housing."""
    _arrange(copies)
    progress.advance(sum(copy.size for copy in copies), progress.LOADING, progress.QUANTISING)


def _arrange(copies: Sequence[HostCopy]) -> None:
    housing = copies[0].housing
    if not housing.is_decided:
        if not any(copy.filed for copy in copies):
            host_copy.join(copies)
            share_with_equals(copies)
        return
    if housing.rounding:
        _round(copies, housing.rounding)
    for copy in copies if not housing.rounding else ():
        copy.use_codes(None)
    if not (housing.directory or housing.rounding):
        host_copy.join(copies)
    elif housing.directory and not housing.is_updated:
        for copy in copies:
            # What has to be computed would be computed in every pass, unless the passes take the codes.
            if not (copy.filed and (copy.filed.extent or housing.rounding)):
                _to_scratch(copy, housing.directory)


def arrange_each(copies: Sequence[HostCopy]) -> None:
    for copy in copies:
        arrange([copy])


def share_with_equals(copies: Sequence[HostCopy]) -> None:
    """Each layer has rotary tables of its own, all equal. Together they can be as large as the rounded weights."""
    buffer, last = copies[0].buffer, copies[-1]
    fills_it = copies[0].start == 0 and host_copy.padded(last.start + last.length) >= tensors.count(buffer)
    are_alone = fills_it and all(map(host_copy.follows, copies, copies[1:]))
    if are_alone and not any(layers.is_parameter(copy.tensor) for copy in copies):
        data = tensors.as_array(buffer).view(np.uint8)
        earlier = _shared.setdefault((last.dtype, len(data), data[:: len(data) // 4096 | 1].tobytes()), buffer)
        if earlier is buffer or np.array_equal(tensors.as_array(earlier).view(np.uint8), data):
            for copy in copies:
                copy.share(earlier)


def store(copy: HostCopy) -> None:
    """Keeps what other code has made of the tensor, housed as it was."""
    was_filed, dtype, housing = copy.filed, copy.dtype, copy.housing
    was_shared, has_changed = copy.shares_home, copy.store()
    if was_shared and copy.dtype != dtype:  # the others get that type too
        share_with_equals([copy])
    if copy.codes and (has_changed or copy.dtype != dtype):
        form = copy.codes.whole.form
        copy.use_codes(None)
        if copy.dtype in rounding.DTYPES:
            _round([copy], form)
    if has_changed and was_filed and housing.directory and not housing.is_updated:
        _to_scratch(copy, housing.directory)


def share_the_cache(groups: Iterable[Sequence[HostCopy]]) -> None:
    """Of the groups that are read from files in each pass, an evenly spread share stays in the system's cache.

    The others leave it after each read. Left to itself the system keeps the most recent, and in a cycle that is larger
    than the cache, those are gone again just before their turn.
    """
    sizes = [(copies, sum(map(bytes_read, copies))) for copies in groups]
    total = sum(size for _, size in sizes)
    share = CACHED_SHARE * host_limits.memory().available / host_limits.local_ranks() / total if total else 1
    credit = 0.0
    for copies, size in sizes:
        credit += share * size
        is_cached = credit >= size
        credit -= size * is_cached
        for copy in copies:
            copy.is_cached = is_cached


def bytes_read(copy: HostCopy) -> int:
    """From files, for each visit in a pass."""
    if copy.codes:
        form = copy.codes.whole.form
        return rounding.stored_bytes(copy.length, copy.dtype, form.bits) * bool(form.directory)
    return copy.size * bool(copy.filed)


def bytes_of_codes_in_ram(copy: HostCopy) -> int:
    form = copy.codes and copy.codes.whole.form
    return rounding.stored_bytes(copy.length, copy.dtype, form.bits) if form and form == Form(form.bits) else 0


def use_spare_ram(copies: Iterable[HostCopy]) -> None:
    """For a model that runs with no flag to say where its weights go. It would read and convert them in every pass."""
    waiting = [copy for copy in copies if copy.filed and copy.housing == UNDECIDED]
    if 2 * sum(copy.size for copy in waiting) * host_limits.local_ranks() <= host_limits.memory().available:
        for copy in waiting:
            host_copy.join([copy])


def leave_files(copies: Iterable[HostCopy], folders: Iterable[Path]) -> None:
    """The files in these folders are about to be overwritten or deleted."""
    doomed = {folder.resolve() for folder in folders}
    for copy in copies:
        used = {file for file in (copy.filed.files if copy.filed else ()) if isinstance(file, UsersFile)}
        if any({file.path.parent.resolve(), file.path.resolve().parent} & doomed for file in used):
            _to_scratch(copy, copy.housing.directory) if copy.housing.directory else host_copy.join([copy])


def for_frozen(
    directory: str | None, bits: int | None = None, *, on_device: bool = False, pager: Pager | None = None
) -> Housing:
    form = bits and (Form(bits, None, on_device, pager) if on_device else Form(bits, directory))
    return Housing(directory, rounding=form or None)


def _to_scratch(copy: HostCopy, directory: str) -> None:
    copy.file(filed.in_scratch(copy.values(), copy.shape, directory))


def _round(copies: Sequence[HostCopy], form: Form) -> None:
    *starts, length = host_copy.starts_of(copies)
    whole = copies[0].codes and copies[0].codes.whole
    places = [copy.codes.start for copy in copies if copy.codes and copy.codes.whole is whole]
    if whole and whole.form == form and [place - places[0] for place in places] == starts:
        return
    link = copies[0].link
    whole = rounded.allocate(length, copies[0].dtype, form, link)
    for copy, start in zip(copies, starts, strict=True):
        part = whole.part(start, copy.length)
        if copy.codes and copy.codes.whole.form.bits == form.bits:
            part.copy_from(copy.codes.whole.part(copy.codes.start, copy.length), link)
        elif not part.fill(copy.values(), link):
            raise NotFinite(copy, copy.tensor.name)
        copy.use_codes(Codes(whole, start))
        copy.forget_pages()
