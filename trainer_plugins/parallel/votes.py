"""A yes or no from every rank, with no wait for the device."""

from trainer_plugins.compat.paddle import collectives, gates
from trainer_plugins.parallel.channel import Channel
from trainer_plugins.parallel.losses import time_limit


class Votes:
    def __init__(self) -> None:
        """All ranks call it. Raises `LostRank` if their hosts cannot reach each other."""
        self._ranks = ranks = collectives.world()
        self._channel = Channel(ranks.members, ranks.rank, lambda it: ranks.objects(it)[0]) if ranks.count > 1 else None

    def has_any(self, vote: bool) -> bool:
        if self._channel is None:
            return vote
        gates.enter(self._ranks.group)  # another rank may first need this one's shards
        return any(self._channel.all_gather(vote, time_limit()))

    def close(self) -> None:
        if self._channel:
            self._channel.close()
