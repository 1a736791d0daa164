"""Have a chat model write wordings, or read facts out of text, and check what it gives."""
