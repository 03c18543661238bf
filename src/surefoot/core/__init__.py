"""The types that everything shares, errors, and small helpers. It imports no other package."""
