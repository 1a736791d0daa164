"""Run a model on this machine: its devices, precision and memory, several processes, and progress bars."""
