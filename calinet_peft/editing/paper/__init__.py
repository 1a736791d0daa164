"""Slots that are trained whole by gradient descent: the paper's recipe, and rows for a user's own training loop."""
