"""How many micro-batches there is room for at once, from what one has taken."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainer_plugins.compat.paddle import devices
from trainer_plugins.planning.fitting import PASSING_WASTE, Batch

_SUMS = 3  # a wave's gradients add up while the last wave's, joined into a copy, leave


@dataclass(frozen=True, kw_only=True)
class Appetite:
    """Of one micro-batch, in bytes."""

    batch: Batch
    working: int  # its peak on the device, beyond all that lasts
    carried: int  # the most that it has there at a point where it could wait
    sent: int  # the activations that it keeps on the host
    gradients: int  # the largest sum that a wave would make, in fp32
    fetched: int  # the weights that it has brought to the device

    def is_refuted_by(self, other: "Appetite") -> bool:
        """Whether it falls far short of what another micro-batch has taken."""
        allowed = PASSING_WASTE * max(1, other.batch.times(self.batch))
        return other.working > allowed * self.working or other.carried > allowed * self.carried

    def most(self, batches: Sequence[Batch], room: int, host_room: int) -> int:
        """The size of the largest round that fits, whichever of these it has."""
        growths = sorted((max(1, batch.times(self.batch)) for batch in batches), reverse=True)
        need, host_need = growths[0] * self.working + _SUMS * self.gradients, growths[0] * self.sent
        for count, growth in enumerate(growths[1:], 1):
            need, host_need = need + growth * self.carried, host_need + growth * self.sent
            if PASSING_WASTE * need > room or host_need > host_room:
                return count
        return len(batches)


def live_and_peak() -> tuple[int, int]:
    """Where the passes run."""
    return (
        devices.host_tensor_bytes() if devices.kind() == "cpu" else (devices.live_bytes(), devices.recent_peak_bytes())
    )
