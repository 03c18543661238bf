from surefoot.policy.evaluation import explain_dropped_gradients as explain

__all__ = ["explain"]
