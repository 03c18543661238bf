from surefoot.train.loop import Schedule  # noqa: F401
