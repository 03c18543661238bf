"""Balances the cartpole in C MuJoCo with an exported policy. No JAX runs here.

surefoot export RUN
python examples/onnx_cartpole.py RUN/policy.onnx
"""

import importlib.util
import sys
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime

STEPS = 1000


def load_cartpole() -> mujoco.MjModel:
    package = Path(importlib.util.find_spec("mujoco_playground").origin).parent
    model = mujoco.MjModel.from_xml_path(str(package / "_src/dm_control_suite/xmls/cartpole.xml"))
    model.opt.timestep = 0.01
    return model


def observe(data: mujoco.MjData) -> np.ndarray:
    """As CartpoleBalance does: the cart, the cosine and sine of the pole, and the velocities."""
    pole = data.xmat[2].reshape(3, 3)
    return np.array([[data.qpos[0], pole[2, 2], pole[0, 2], *data.qvel]], np.float32)


def main(path: str) -> None:
    policy = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    model = load_cartpole()
    data = mujoco.MjData(model)
    data.qpos[:] = 0.05, 0.03
    mujoco.mj_forward(model, data)
    tilt = 0.0
    for _ in range(STEPS):
        action, fault = policy.run(["action", "fault"], {"obs": observe(data)})
        if fault[0]:
            sys.exit("The policy was given a bad observation.")
        data.ctrl = action[0]
        mujoco.mj_step(model, data)
        tilt = max(tilt, abs(data.qpos[1]))
    print(f"Largest tilt in {STEPS} steps, in degrees: {np.degrees(tilt):.2f}")


if __name__ == "__main__":
    main(sys.argv[1])
