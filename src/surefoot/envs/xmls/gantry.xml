<mujoco model="gantry">
  <option integrator="Euler"/>
  <default>
    <geom contype="0" conaffinity="0"/>
    <joint type="slide"/>
    <velocity kv="150" ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <light pos="0 0 3"/>
    <geom name="bed" type="plane" size="1 1 0.1" rgba="0.8 0.8 0.8 1"/>
    <body name="bridge" pos="0 0 0.2">
      <joint name="x" axis="1 0 0"/>
      <geom name="bridge" type="box" size="0.02 1 0.02" mass="1" rgba="0.2 0.4 0.8 1"/>
      <body name="carriage">
        <joint name="y" axis="0 1 0"/>
        <geom name="carriage" type="box" size="0.05 0.05 0.05" mass="1" rgba="0.9 0.5 0.2 1"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <velocity name="bridge" joint="x"/>
    <velocity name="carriage" joint="y"/>
  </actuator>
</mujoco>
