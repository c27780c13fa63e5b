"""Holding: the link to the device, host buffers, and the columns and stores that keep a lane's values."""
