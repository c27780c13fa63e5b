"""The names that Paddle's IR gives to operators and their operands."""

ADAMS = ("pd_op.adam_", "pd_op.adamw_")
ADD_ALL = "pd_op.add_n"
CAST = "pd_op.cast"
CLIPS = ("pd_op.multiply", "pd_op.scale", "pd_op.scale_", "pd_op.clip", "pd_op.clip_by_norm")
COALESCE = "pd_op.coalesce_tensor"
COMBINE, SPLIT = "builtin.combine", "builtin.split"  # values into a list, and back
FETCH = "pd_op.memcpy_h2d"
PENALTY_TERMS = ("pd_op.scale", "pd_op.sign")
REDUCTIONS = ("pd_op.all_reduce", "pd_op.all_reduce_", "pd_op.c_allreduce_sum", "pd_op.c_allreduce_sum_")

MOMENTS = ("moment1", "moment2", "moment2_max")
NOT_STATE = ("param", "grad", "learning_rate", "skip_update")  # the operands of an update that are not its own
