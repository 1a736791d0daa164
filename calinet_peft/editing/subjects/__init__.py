"""The slots that carry a subject from its name to the blank. `keys.py` fits them."""
