"""Timing: the optimizer step, and what builds its lanes."""
