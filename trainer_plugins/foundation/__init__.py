"""What all the packages use, with no Paddle in it: types, sizes, the log, patches, threads and the host's limits."""
