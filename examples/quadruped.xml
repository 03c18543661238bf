<!-- A small quadruped with torque motors, for the tutorial. It needs no meshes. -->
<mujoco model="quadruped">
  <compiler angle="radian"/>
  <default>
    <joint axis="0 1 0" damping="0.1" armature="0.01"/>
    <geom rgba="0.35 0.38 0.42 1"/>
    <motor ctrlrange="-17 17"/>
    <default class="roll"><joint axis="1 0 0" range="-0.8 0.8"/></default>
    <default class="pitch"><joint range="-1 2.6"/></default>
    <default class="knee"><joint range="-2.6 -0.5"/></default>
    <default class="hip"><geom size="0.04" mass="0.5"/></default>
    <default class="thigh"><geom type="capsule" fromto="0 0 0 0 0 -0.18" size="0.018" mass="0.6"/></default>
    <default class="shin"><geom type="capsule" fromto="0 0 0 0 0 -0.16" size="0.011" mass="0.1"/></default>
    <default class="foot"><geom pos="0 0 -0.18" size="0.02" mass="0.04" rgba="0.1 0.1 0.1 1"/></default>
  </default>
  <worldbody>
    <body name="trunk" pos="0 0 0.4">
      <freejoint/>
      <geom type="box" size="0.2 0.07 0.04" mass="4" rgba="0.9 0.55 0.15 1"/>
      <geom type="box" size="0.03 0.04 0.025" pos="0.22 0 0.03" mass="0.2"/>
      <body name="front_left_hip" pos="0.18 0.06 0">
        <joint name="front_left_roll" class="roll"/>
        <geom class="hip"/>
        <body name="front_left_thigh" pos="0 0.06 0">
          <joint name="front_left_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="front_left_shin" pos="0 0 -0.18">
            <joint name="front_left_knee" class="knee"/>
            <geom class="shin"/>
            <geom name="front_left_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="front_right_hip" pos="0.18 -0.06 0">
        <joint name="front_right_roll" class="roll"/>
        <geom class="hip"/>
        <body name="front_right_thigh" pos="0 -0.06 0">
          <joint name="front_right_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="front_right_shin" pos="0 0 -0.18">
            <joint name="front_right_knee" class="knee"/>
            <geom class="shin"/>
            <geom name="front_right_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_left_hip" pos="-0.18 0.06 0">
        <joint name="rear_left_roll" class="roll"/>
        <geom class="hip"/>
        <body name="rear_left_thigh" pos="0 0.06 0">
          <joint name="rear_left_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="rear_left_shin" pos="0 0 -0.18">
            <joint name="rear_left_knee" class="knee"/>
            <geom class="shin"/>
            <geom name="rear_left_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_right_hip" pos="-0.18 -0.06 0">
        <joint name="rear_right_roll" class="roll"/>
        <geom class="hip"/>
        <body name="rear_right_thigh" pos="0 -0.06 0">
          <joint name="rear_right_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="rear_right_shin" pos="0 0 -0.18">
            <joint name="rear_right_knee" class="knee"/>
            <geom class="shin"/>
            <geom name="rear_right_foot" class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="front_left_roll"/>
    <motor joint="front_left_pitch"/>
    <motor joint="front_left_knee"/>
    <motor joint="front_right_roll"/>
    <motor joint="front_right_pitch"/>
    <motor joint="front_right_knee"/>
    <motor joint="rear_left_roll"/>
    <motor joint="rear_left_pitch"/>
    <motor joint="rear_left_knee"/>
    <motor joint="rear_right_roll"/>
    <motor joint="rear_right_pitch"/>
    <motor joint="rear_right_knee"/>
  </actuator>
  <keyframe>
    <key name="home" qpos="0 0 0.27  1 0 0 0  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6"/>
  </keyframe>
</mujoco>
