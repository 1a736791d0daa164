"""What values mean, what fires them, and how an answer forms from layer to layer. Every hook is removed again."""
