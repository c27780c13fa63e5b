"""Every private name and version difference of Paddle and its trainers."""
