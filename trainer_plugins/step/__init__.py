"""The replacement optimizer step and its stages."""
