"""Holding: the ways in which a lane keeps its gradients."""
