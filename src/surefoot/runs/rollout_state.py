from surefoot.runs.checkpoints import RolloutState

packed = RolloutState.pack
