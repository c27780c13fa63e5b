"""Speed beside the alternatives. `python -m benchmarks --help` lists the suites."""
