"""The phases of a training run."""

from enum import Enum, auto


class Phase(Enum):
    UNBUILT = auto()  # there is no step yet, and the optimizer's own tables hold whatever state there is
    TRAINING = auto()  # the step carries out the placement, and has the model's weights and gradients in its care
    OUTDATED = auto()  # it still has them, but the placement has changed, and the next step builds anew
    RESTING = auto()  # the model is a plain model again, and the step only holds the state
