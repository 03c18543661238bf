from surefoot.train.runtime import narrowed_seed as narrowed  # noqa: F401
