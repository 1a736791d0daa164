"""An adapter as it is stored: the report beside its weights, what a later run takes over, and where it is saved."""
