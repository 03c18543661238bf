<mujoco model="box drop">
  <option iterations="8" ls_iterations="8"/>
  <worldbody>
    <light pos="0 0 3"/>
    <geom name="floor" type="plane" size="3 3 0.1"/>
    <body name="box" pos="0 0 0.5">
      <freejoint name="box"/>
      <geom name="box" type="box" size="0.1 0.1 0.1" mass="1" rgba="0.9 0.5 0.2 1"/>
    </body>
  </worldbody>
  <actuator>
    <motor name="lift" joint="box" gear="0 0 15 0 0 0" ctrlrange="-1 1"/>
  </actuator>
  <sensor>
    <framepos name="position" objtype="body" objname="box"/>
  </sensor>
</mujoco>
