"""Deciding: where each thing lives, and how many bytes that is. Plain data, with no Paddle."""
