"""One training run: its phase, its patches and its link."""
