"""How we hear of what Paddle and the user's code do: with tensors, layers, gradients and saved tensors."""
