"""The slots that give an answer. `fact_slots.py` makes them, and `training.py` trains what they add."""
