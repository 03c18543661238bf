<mujoco model="starfish">
  <option solver="CG" iterations="6" ls_iterations="3"/>
  <default>
    <joint type="hinge" axis="0 1 0" range="-45 45" damping="0.05" stiffness="0.1" armature="0.002"/>
    <motor gear="0.6" ctrlrange="-1 1"/>
    <default class="link">
      <geom type="capsule" fromto="0 0 0 0.1 0 0" size="0.015" conaffinity="0" rgba="0.9 0.5 0.2 1"/>
    </default>
  </default>
  <worldbody>
    <light pos="0 0 3"/>
    <geom name="floor" type="plane" size="2 2 0.1" rgba="0.8 0.8 0.8 1"/>
    <body name="arm_0" pos="0 0 0.02" euler="0 0 0">
      <joint name="shoulder_0"/><geom name="upper_0" class="link"/>
      <body pos="0.1 0 0">
        <joint name="elbow_0"/><geom name="middle_0" class="link"/>
        <body pos="0.1 0 0">
          <joint name="wrist_0"/><geom name="lower_0" class="link"/>
          <site name="tip_0" pos="0.1 0 0"/>
        </body>
      </body>
    </body>
    <body name="arm_1" pos="0 0 0.02" euler="0 0 90">
      <joint name="shoulder_1"/><geom name="upper_1" class="link"/>
      <body pos="0.1 0 0">
        <joint name="elbow_1"/><geom name="middle_1" class="link"/>
        <body pos="0.1 0 0">
          <joint name="wrist_1"/><geom name="lower_1" class="link"/>
          <site name="tip_1" pos="0.1 0 0"/>
        </body>
      </body>
    </body>
    <body name="arm_2" pos="0 0 0.02" euler="0 0 180">
      <joint name="shoulder_2"/><geom name="upper_2" class="link"/>
      <body pos="0.1 0 0">
        <joint name="elbow_2"/><geom name="middle_2" class="link"/>
        <body pos="0.1 0 0">
          <joint name="wrist_2"/><geom name="lower_2" class="link"/>
          <site name="tip_2" pos="0.1 0 0"/>
        </body>
      </body>
    </body>
    <body name="arm_3" pos="0 0 0.02" euler="0 0 270">
      <joint name="shoulder_3"/><geom name="upper_3" class="link"/>
      <body pos="0.1 0 0">
        <joint name="elbow_3"/><geom name="middle_3" class="link"/>
        <body pos="0.1 0 0">
          <joint name="wrist_3"/><geom name="lower_3" class="link"/>
          <site name="tip_3" pos="0.1 0 0"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="shoulder_0"/><motor joint="elbow_0"/><motor joint="wrist_0"/>
    <motor joint="shoulder_1"/><motor joint="elbow_1"/><motor joint="wrist_1"/>
    <motor joint="shoulder_2"/><motor joint="elbow_2"/><motor joint="wrist_2"/>
    <motor joint="shoulder_3"/><motor joint="elbow_3"/><motor joint="wrist_3"/>
  </actuator>
</mujoco>
