"""All that reaches below Python: Paddle's C++ objects and functions, and CUDA's driver. See Note [Self-tests]."""
