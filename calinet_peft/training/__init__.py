"""Examples, anchors, cached states and fitting."""
