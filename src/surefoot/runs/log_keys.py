from surefoot.runs.logs import *  # noqa: F403
