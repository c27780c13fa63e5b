"""One module a suite. Each has `run(settings) -> Table`, and is found by its file name."""
