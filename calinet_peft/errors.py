"""The one exception that this package raises on purpose."""


class CaliNetError(ValueError):
    """Bad input or a failed run. The message names the cause, the place and the remedy."""
