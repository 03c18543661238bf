from surefoot.policy.evaluation import Sweep

__all__ = ["Sweep"]
