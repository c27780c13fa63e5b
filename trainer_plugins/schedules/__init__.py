"""The order in which a step's micro-batches meet the model's groups."""
