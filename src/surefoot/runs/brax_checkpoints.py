from surefoot.runs.imported import brax_folders as folders_in

__all__ = ["folders_in"]
