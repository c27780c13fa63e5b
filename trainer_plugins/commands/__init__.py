"""The commands of `python -m trainer_plugins`. `check.py` and `plan.py` import no Paddle until they run."""


class CommandError(Exception):
    """The command cannot start. Its message is shown with no traceback."""
