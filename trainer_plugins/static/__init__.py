"""Offload for static programs. Each rewrite changes `(main_program, startup_program)` in place, and reports."""

from trainer_plugins.compat import versions

versions.require_paddle_3("trainer_plugins.static")

from trainer_plugins.static.casts import cast_parameters_in_optimizer, offload_master_parameters  # noqa: E402
from trainer_plugins.static.dist_model import rewrite_dist_model  # noqa: E402
from trainer_plugins.static.moments import offload_optimizer_state  # noqa: E402
from trainer_plugins.static.report import Report  # noqa: E402
from trainer_plugins.static.shards import shard_parameter_casts  # noqa: E402

__all__ = [
    "Report",
    "cast_parameters_in_optimizer",
    "offload_master_parameters",
    "offload_optimizer_state",
    "rewrite_dist_model",
    "shard_parameter_casts",
]
