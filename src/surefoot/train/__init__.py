"""The training loop, with its evaluations and its devices."""
