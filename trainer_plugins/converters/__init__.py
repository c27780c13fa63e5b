"""Ways to run one kind of sublayer with less on the device."""
