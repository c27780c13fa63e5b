"""The tensors that come to the device and leave it together, and the places that they come from."""
