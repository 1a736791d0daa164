"""From facts to slots. `pipeline.py` has the whole method, from top to bottom."""
