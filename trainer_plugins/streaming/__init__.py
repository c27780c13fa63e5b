"""Makes a model stream: gives its tensors a home off the device, and ties its groups, hooks and access together."""
