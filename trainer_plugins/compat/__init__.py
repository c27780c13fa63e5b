"""Every private name and version difference of Paddle and its trainers."""

import zlib

# Paddle 2.6 exports a zlib of its own. If Python's has not bound its functions by then, it mixes the two, and SciPy
# fails to import.
zlib.decompress(zlib.compress(b"bind"))
