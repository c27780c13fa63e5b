"""Gives each micro-batch of a round the random numbers that it would get under stock.

Note [Foreseeing draws]
Under stock, micro-batch 1 draws where micro-batch 0 has left off. In a round it starts before 0 has ended. But how far
dropout moves the generator depends only on the shapes that it gets. So the draws of 0 are foreseen from the shapes of
its inputs, and made on empty tensors, which gives the state for 1 to start from. Each strand then has a generator
state of its own. That is only a guess: before 1 may add a gradient, its start is compared with the real end of 0.

Say a batch of [2, 24] has led to a draw of [2, 24, 64]. Then one of [2, 31] is expected to draw [2, 31, 64].
"""

from trainer_plugins.compat.paddle.generators import Draw, Generators, States


class DrawForecast:
    def __init__(self) -> None:
        self.draws: list[Draw] = []  # of the latest micro-batch that it has learnt from
        self._sources: list[list[set[int]]] = []  # for each axis of each, the dimensions that it has always equalled
        self._dimension_count = 0

    def learn(self, dimensions: list[int], draws: list[Draw]) -> None:
        sources = [[{n for n, one in enumerate(dimensions) if one == size} for size in draw.shape] for draw in draws]
        is_alike = [len(draw.shape) for draw in draws] == [len(draw.shape) for draw in self.draws]
        if is_alike and len(dimensions) == self._dimension_count:
            for axes, earlier in zip(sources, self._sources, strict=True):
                axes[:] = map(set.intersection, axes, earlier)
        self.draws, self._sources, self._dimension_count = draws, sources, len(dimensions)

    def starts(self, batches: list[list[int]], generators: Generators) -> list[States]:
        """The state at which each would start, from their dimensions. The generators are left at the first."""
        found = [generators.states()]
        try:
            for dimensions in batches[:-1]:
                for draw, sources in zip(self.draws, self._sources, strict=True):
                    shape = [
                        dimensions[min(axis)] if axis and len(dimensions) == self._dimension_count else size
                        for size, axis in zip(draw.shape, sources, strict=True)
                    ]
                    draw._replace(shape=tuple(shape)).repeat()
                found.append(generators.states())
        finally:
            generators.set(found[0])
        return found
