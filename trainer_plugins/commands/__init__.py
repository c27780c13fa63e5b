"""The commands of `python -m trainer_plugins`. None imports Paddle until it runs."""


class CommandError(Exception):
    """The command cannot start. Its message is shown with no traceback."""
