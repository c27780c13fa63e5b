"""What the examples share. It is no part of the installed package."""
