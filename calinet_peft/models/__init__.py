"""Find a model and load it: from a folder, from the Hub, as an adapter on its base, or behind a server."""
