"""The public functions. They check their arguments and put the parts together, and print only progress bars."""
