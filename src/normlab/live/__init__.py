"""Attach to a live training loop, and judge it."""
