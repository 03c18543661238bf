"""Functions on `mjx.Model`, `mjx.Data` and `mjx.step` that need no env."""
