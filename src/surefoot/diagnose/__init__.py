"""Finds out why an env blew up, or whether it will."""
