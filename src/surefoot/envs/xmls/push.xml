<mujoco model="push">
  <option iterations="6" ls_iterations="6"/>
  <default>
    <geom type="sphere" contype="0" conaffinity="0"/>
    <joint type="slide"/>
    <velocity kv="20" ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <light pos="0 0 3"/>
    <geom name="table" type="plane" size="1 1 0.1" rgba="0.8 0.8 0.8 1"/>
    <body name="paddle" pos="-0.13 0 0.05">
      <joint name="paddle_x" axis="1 0 0"/>
      <joint name="paddle_y" axis="0 1 0"/>
      <geom name="paddle" type="capsule" fromto="0 -0.15 0 0 0.15 0" size="0.05" mass="1"
            rgba="0.2 0.4 0.8 1"/>
    </body>
    <body name="puck" pos="0 0 0.0495">
      <joint name="puck_x" axis="1 0 0"/>
      <joint name="puck_y" axis="0 1 0"/>
      <joint name="puck_z" axis="0 0 1"/>
      <geom name="puck" size="0.05" mass="0.3" rgba="0.9 0.5 0.2 1"/>
    </body>
  </worldbody>
  <contact>
    <pair name="slide" geom1="table" geom2="puck" friction="0.4 0.4" solref="0.04 1"/>
    <pair name="push" geom1="paddle" geom2="puck" friction="0.9 0.9" solref="0.04 1"/>
  </contact>
  <actuator>
    <velocity name="x" joint="paddle_x"/>
    <velocity name="y" joint="paddle_y"/>
  </actuator>
</mujoco>
