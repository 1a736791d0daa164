"""Measure what a model says, and return plain dataclasses. `evaluation_set.py` has the questions of a run."""
