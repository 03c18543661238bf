from surefoot.upstream.trainers import restarting as resetting

__all__ = ["resetting"]
