from surefoot.runs.plots import draw_groups

__all__ = ["draw_groups"]
