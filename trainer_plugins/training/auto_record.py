"""What `--offload_auto` has chosen, as a checkpoint keeps it. See Note [The same choice]."""

from dataclasses import dataclass, replace

from trainer_plugins.compat.trainers import records
from trainer_plugins.compat.trainers.trainer_types import State
from trainer_plugins.converters.sizes import Sizes
from trainer_plugins.planning.fitting import Choices
from trainer_plugins.planning.placement import Offload

_RECORD = "auto"
_CHOSEN = "ratio", "gradients", "parameters", "activations"
_SAME_CARD = 0.1  # a budget within this share of the earlier one is that of the same card. What it has free varies


@dataclass(frozen=True, kw_only=True)
class Choice:
    job: str  # a description of what it was made for
    budget: int
    working: int  # the bytes that the measured step took beyond all that lasts
    offload: Offload
    one_by_one: Offload  # should the micro-batches turn out unable to run layer by layer


def write(state: State, choice: Choice, sizes: Sizes | None) -> None:
    record = {"job": choice.job, "budget": choice.budget, "working": choice.working}
    record |= {"offload": _plain(choice.offload), "one_by_one": _plain(choice.one_by_one)}
    record |= {"pieces": [sizes.room, sizes.has_cut] if sizes else [choice.budget, False]}
    records.write(state, _RECORD, record)


def read(state: State, choices: Choices, job: str, budget: int) -> tuple[Choice, tuple[int, bool]] | None:
    """With the room for pieces, and whether any layer has run in them. None if it is for another job or card."""
    record = records.read(state, _RECORD)
    if not record or record["job"] != job or abs(record["budget"] - budget) > _SAME_CARD * budget:
        return None
    offload, one_by_one = (_offload(record[name], choices) for name in ("offload", "one_by_one"))
    choice = Choice(job=job, budget=record["budget"], working=record["working"], offload=offload, one_by_one=one_by_one)
    return choice, tuple(record["pieces"])


def _plain(offload: Offload) -> dict[str, object]:
    return {name: getattr(offload, name) for name in _CHOSEN} | {"on_disk": offload.directory is not None}


def _offload(plain: records.Record, choices: Choices) -> Offload:
    directory = choices.most.directory if plain["on_disk"] else None
    return replace(choices.least, directory=directory, **{name: plain[name] for name in _CHOSEN})
