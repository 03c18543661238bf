<mujoco model="linkage">
  <option iterations="1" ls_iterations="8"/>
  <default>
    <joint type="hinge" axis="0 1 0" damping="0.2" armature="0.005" range="-60 60"/>
    <!-- One iteration cannot resolve contacts that are stiff from the first touch. -->
    <geom type="capsule" size="0.012" contype="0" conaffinity="0" solimp="0.5 0.95 0.01"
          rgba="0.9 0.5 0.2 1"/>
    <position kp="1" ctrlrange="-1 1" gear="2"/>
    <default class="pad">
      <geom type="sphere" size="0.015" contype="1" rgba="0.2 0.2 0.2 1"/>
    </default>
  </default>
  <worldbody>
    <light pos="0 0 3"/>
    <geom name="floor" type="plane" size="10 2 0.1" conaffinity="1" rgba="0.8 0.8 0.8 1"/>
    <body name="torso" pos="0 0 0.185">
      <joint name="x" type="slide" axis="1 0 0" damping="0" armature="0" limited="false"/>
      <joint name="z" type="slide" axis="0 0 1" damping="0" armature="0" limited="false"/>
      <joint name="pitch" damping="0" armature="0" limited="false"/>
      <geom name="torso" fromto="-0.25 0 0 0.25 0 0" size="0.03" contype="1"/>
      <body name="rear_crank" pos="-0.22 0 0">
        <joint name="rear_crank"/>
        <geom name="rear_crank" fromto="0 0 0 -0.06 0 -0.15"/>
        <body name="rear_foot" pos="-0.06 0 -0.15">
          <joint name="rear_ankle"/>
          <geom name="rear_foot" fromto="0 0 0 0.16 0 0"/>
          <geom name="rear_pad_0" class="pad" pos="0 0 -0.015"/>
          <geom name="rear_pad_1" class="pad" pos="0.04 0 -0.015"/>
          <geom name="rear_pad_2" class="pad" pos="0.08 0 -0.015"/>
          <geom name="rear_pad_3" class="pad" pos="0.12 0 -0.015"/>
          <geom name="rear_pad_4" class="pad" pos="0.16 0 -0.015"/>
        </body>
      </body>
      <body name="rear_rocker" pos="-0.12 0 0">
        <joint name="rear_rocker"/>
        <geom name="rear_rocker" fromto="0 0 0 0 0 -0.15"/>
      </body>
      <body name="front_crank" pos="0.14 0 0">
        <joint name="front_crank"/>
        <geom name="front_crank" fromto="0 0 0 -0.06 0 -0.15"/>
        <body name="front_foot" pos="-0.06 0 -0.15">
          <joint name="front_ankle"/>
          <geom name="front_foot" fromto="0 0 0 0.16 0 0"/>
          <geom name="front_pad_0" class="pad" pos="0 0 -0.015"/>
          <geom name="front_pad_1" class="pad" pos="0.04 0 -0.015"/>
          <geom name="front_pad_2" class="pad" pos="0.08 0 -0.015"/>
          <geom name="front_pad_3" class="pad" pos="0.12 0 -0.015"/>
          <geom name="front_pad_4" class="pad" pos="0.16 0 -0.015"/>
        </body>
      </body>
      <body name="front_rocker" pos="0.24 0 0">
        <joint name="front_rocker"/>
        <geom name="front_rocker" fromto="0 0 0 0 0 -0.15"/>
      </body>
    </body>
  </worldbody>
  <equality>
    <connect name="rear_loop" body1="rear_rocker" body2="rear_foot" anchor="0 0 -0.15"/>
    <connect name="front_loop" body1="front_rocker" body2="front_foot" anchor="0 0 -0.15"/>
  </equality>
  <actuator>
    <position name="rear" joint="rear_crank"/>
    <position name="front" joint="front_crank"/>
  </actuator>
</mujoco>
