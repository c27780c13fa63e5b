"""The file of `--offload_trace`."""

import json
import os
from pathlib import Path

from trainer_plugins.compat.paddle import collectives
from trainer_plugins.foundation.log import logger
from trainer_plugins.planning.timeline import Timeline


class TraceFile:
    """
    Raises:
        OSError: The path cannot be written.
    """

    def __init__(self, given: str | os.PathLike[str], rank: int) -> None:
        self.path, self._step = Path(given).expanduser(), 0
        try:
            if self.path.is_dir():
                raise IsADirectoryError(0, "it is a folder")
            if collectives.world_size() > 1:
                self.path = self.path.with_stem(f"{self.path.stem}.rank{rank}")
            self.path.parent.mkdir(parents=True, exist_ok=True)
            is_new = not os.path.lexists(self.path)
            self.path.open("a").close()
            if is_new:
                self.path.unlink()
        except OSError as error:
            raise OSError(f"{self._fault(error)} Give the path of a file that can be written.") from error

    def write(self, timeline: Timeline, step: int) -> None:
        """A failure does not stop the training."""
        try:
            self.path.write_text(json.dumps(timeline.chrome_trace(f"step {step}")))
            self._step = step
        except OSError as error:
            self._step = 0
            logger.warning(self._fault(error))

    def announce(self) -> None:
        if self._step:
            logger.info("--offload_trace: step %d is in %s. Open it with Perfetto.", self._step, self.path)
        else:
            logger.warning("--offload_trace: no whole step has been written to %s.", self.path)

    def _fault(self, error: OSError) -> str:
        return f"--offload_trace cannot write {self.path}: {error.strerror}."
