"""The linear algebra with which keys and gates are fitted."""
