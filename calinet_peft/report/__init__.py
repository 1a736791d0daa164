"""Results: what the functions return, and how they read as text."""
