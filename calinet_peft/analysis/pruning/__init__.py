"""Magnitude pruning: which weights it takes, and Iterated Reset, which takes them during training."""
