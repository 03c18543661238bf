"""Functions on `mjx.Data` and `mjx.step` that need no env."""
