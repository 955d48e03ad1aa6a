"""Resolve a user's model or placement: name it, bundle it, load it and validate it."""
