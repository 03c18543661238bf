<mujoco model="tentacle">
  <option solver="CG" iterations="6" ls_iterations="3"/>
  <default>
    <joint type="hinge" axis="0 1 0" range="-35 35" damping="0.05" stiffness="0.3" armature="0.002"/>
    <default class="link">
      <geom type="capsule" fromto="0 0 0 0.08 0 0" size="0.015" conaffinity="0" rgba="0.9 0.5 0.2 1"/>
    </default>
    <motor gear="0.4" ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <light pos="0 0 3"/>
    <geom name="floor" type="plane" size="2 2 0.1" conaffinity="1" rgba="0.8 0.8 0.8 1"/>
    <body name="link_0" pos="0 0 0.02">
      <joint name="joint_0"/>
      <geom name="link_0" class="link"/>
      <body name="link_1" pos="0.08 0 0">
        <joint name="joint_1"/>
        <geom name="link_1" class="link"/>
        <body name="link_2" pos="0.08 0 0">
          <joint name="joint_2"/>
          <geom name="link_2" class="link"/>
          <body name="link_3" pos="0.08 0 0">
            <joint name="joint_3"/>
            <geom name="link_3" class="link"/>
            <body name="link_4" pos="0.08 0 0">
              <joint name="joint_4"/>
              <geom name="link_4" class="link"/>
              <body name="link_5" pos="0.08 0 0">
                <joint name="joint_5"/>
                <geom name="link_5" class="link"/>
                <body name="link_6" pos="0.08 0 0">
                  <joint name="joint_6"/>
                  <geom name="link_6" class="link"/>
                  <body name="link_7" pos="0.08 0 0">
                    <joint name="joint_7"/>
                    <geom name="link_7" class="link"/>
                    <body name="link_8" pos="0.08 0 0">
                      <joint name="joint_8"/>
                      <geom name="link_8" class="link"/>
                      <body name="link_9" pos="0.08 0 0">
                        <joint name="joint_9"/>
                        <geom name="link_9" class="link"/>
                        <site name="tip" pos="0.08 0 0"/>
                      </body>
                    </body>
                  </body>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="joint_0" joint="joint_0"/>
    <motor name="joint_1" joint="joint_1"/>
    <motor name="joint_2" joint="joint_2"/>
    <motor name="joint_3" joint="joint_3"/>
    <motor name="joint_4" joint="joint_4"/>
    <motor name="joint_5" joint="joint_5"/>
    <motor name="joint_6" joint="joint_6"/>
    <motor name="joint_7" joint="joint_7"/>
    <motor name="joint_8" joint="joint_8"/>
    <motor name="joint_9" joint="joint_9"/>
  </actuator>
</mujoco>
