from surefoot.runs.plots import plot

__all__ = ["plot"]
