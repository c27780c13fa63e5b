"""The slow path: other code that touches a weight, a gradient or optimizer state which is kept elsewhere."""
