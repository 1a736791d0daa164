"""What editing needs to know of a model. `profile.py` computes it once, and the cache keeps it."""
