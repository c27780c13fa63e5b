"""All that `--offload_auto` keeps on the device for one job. See Note [Giving way]."""

from typing import NamedTuple

from trainer_plugins.memory.pages import Pager
from trainer_plugins.runtime.keeping import Spares


class Cache(NamedTuple):
    pager: Pager  # of what lives there
    spares: Spares  # of what streams
