"""Runs an unedited script with our flags. Only here are imported classes changed."""
