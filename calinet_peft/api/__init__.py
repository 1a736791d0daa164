"""The public functions. They put the parts together, and print nothing but progress bars."""
