"""The names in a run's logs."""

from surefoot.faults.detection import Fault

Line = dict[str, float]  # One point of a log: its "step", and values by name.

RETURN, TRACKING_ERROR = "eval/episode_reward", "eval/tracking_error"
TRAINING_RETURN, EPISODES = "episode/sum_reward", "episode/count"
SPEED, WALLTIME, COMPILE_TIME = "training/sps", "training/walltime", "training/compile_time"

FAULTS, OVERFLOWS, DROPPED = "training/faults", "training/overflows", "training/dropped_gradients"
RUNAWAYS, LEFT_OUT = "training/runaways", "training/left_out"
REUSED_STARTS = "training/reused_starts"
FAULT_SOURCES = {f"{FAULTS}/{Fault.names(source)[0]}": source for source in Fault}
# Running totals over the whole run.
COUNTERS = (FAULTS, OVERFLOWS, DROPPED, RUNAWAYS, LEFT_OUT, REUSED_STARTS, *FAULT_SOURCES)
