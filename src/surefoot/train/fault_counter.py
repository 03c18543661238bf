from surefoot.train.reporter import FaultCounter  # noqa: F401
