"""Timing: the events of the forward and backward passes, and what moves at them."""
