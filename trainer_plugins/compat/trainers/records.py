"""Small records that a checkpoint keeps.

They lie in `trial_params` of `trainer_state.json`, a field that both trainers save and load, and never use.
"""

from typing import Any

from trainer_plugins.compat.trainers.trainer_types import State

Record = dict[str, Any]  # of what JSON can hold
_PREFIX = "offload_"


def write(state: State, name: str, record: Record) -> None:
    state.trial_params = {**(state.trial_params or {}), _PREFIX + name: record}


def read(state: State, name: str) -> Record | None:
    return (state.trial_params or {}).get(_PREFIX + name)
