"""One callback a feature: each checks its arguments, then sets options of the one step."""
