"""What the ranks agree on and exchange."""
