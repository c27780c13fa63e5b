"""Timing: what moves between host and device while the forward and backward passes run."""
