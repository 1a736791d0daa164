"""The probes that tell which relation is asked. `fact_gates.py` gives each fact its own."""
