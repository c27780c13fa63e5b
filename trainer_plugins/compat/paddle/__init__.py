"""Paddle's private names, and the differences between its versions."""
