<!--
  The SO-101 follower without meshes, in metres, kilograms and radians.

  Frames, inertias, ranges and servo values are the figures that TheRobotStudio publishes for
  so101_new_calib, under the same names, so either model can stand in for the other. The boxes
  follow the outline of the printed parts.
-->
<mujoco model="so101">
  <compiler angle="radian"/>

  <default>
    <default class="so101">
      <joint damping="0.6" frictionloss="0.052" armature="0.028"/>
      <position kp="998.22" kv="2.731" forcerange="-3.35 3.35" inheritrange="1"/>
      <geom type="box" rgba="0.95 0.75 0.2 1"/>
      <site group="3"/>
      <default class="servo">
        <geom rgba="0.15 0.15 0.15 1"/>
      </default>
      <!-- Stiff contact with torsional friction, so that a pinched object neither sinks nor spins. -->
      <default class="pad">
        <geom condim="4" friction="1 0.005" solref="0.01 1" solimp="0.95 0.99" priority="1"/>
      </default>
    </default>
  </default>

  <worldbody>
    <body name="base" childclass="so101">
      <inertial mass="0.147" pos="0.0137179 -0.000052 0.0334843"
                fullinertia="1.14686e-4 1.36117e-4 1.30364e-4 -4.59787e-7 4.97151e-6 9.75275e-8"/>
      <geom name="base_foot" pos="0.021 0 0.0066" size="0.043 0.041 0.009"/>
      <geom name="base_wings" pos="0.021 0 0.0066" size="0.027 0.053 0.009"/>
      <geom name="base_tower" pos="-0.0035 0 0.0426" size="0.0275 0.025 0.027"/>
      <geom name="base_servo" class="servo" pos="0.0385 0 0.044" size="0.0145 0.015 0.018"/>
      <site name="baseframe"/>
      <body name="shoulder" pos="0.0388353 0 0.0624" quat="0 0 1 0">
        <joint name="shoulder_pan" range="-1.919862 1.919862"/>
        <inertial mass="0.100006" pos="-0.0307604 -0.0000167 -0.0252713"
                  fullinertia="8.3759e-5 8.10403e-5 2.39783e-5 7.55525e-8 -1.16342e-6 1.54663e-7"/>
        <geom name="shoulder_collar" pos="-0.032 0 -0.024" size="0.018 0.026 0.014"/>
        <geom name="shoulder_back" pos="-0.0345 0 0.0175" size="0.0125 0.019 0.0275"/>
        <geom name="shoulder_upper_fork" pos="-0.0055 0 -0.005" size="0.0165 0.012 0.005"/>
        <geom name="shoulder_lower_fork" pos="-0.0055 0 0.0415" size="0.0165 0.012 0.0045"/>
        <geom name="shoulder_servo" class="servo" pos="-0.0304 0 -0.0512" size="0.0124 0.019 0.0132"/>
        <body name="upper_arm" pos="-0.0303992 -0.0182778 -0.0542" quat="1 -1 -1 -1">
          <joint name="shoulder_lift" range="-1.745329 1.745329"/>
          <inertial mass="0.103" pos="-0.0898471 -0.0083822 0.0184089"
                    fullinertia="4.08002e-5 1.47318e-4 1.42487e-4 -1.97819e-5 -4.03016e-8 8.97326e-9"/>
          <geom name="upper_arm_fork" pos="-0.034 0 0.0185" size="0.044 0.012 0.0315"/>
          <geom name="upper_arm_beam" pos="-0.104 0 0.0185" size="0.026 0.012 0.0255"/>
          <geom name="upper_arm_servo" class="servo" pos="-0.1126 -0.025 0.0185" size="0.0124 0.013 0.0185"/>
          <body name="lower_arm" pos="-0.11257 -0.028 0" quat="1 0 0 1">
            <joint name="elbow_flex" range="-1.69 1.69"/>
            <inertial mass="0.104" pos="-0.0980701 0.0032438 0.0182831"
                      fullinertia="2.87438e-5 1.59844e-4 1.4529e-4 7.41152e-6 1.26409e-6 -4.90188e-8"/>
            <geom name="lower_arm_beam" pos="-0.0405 0 0.0185" size="0.0505 0.012 0.0295"/>
            <geom name="lower_arm_collar" pos="-0.1048 0.003 0.0185" size="0.0138 0.018 0.0265"/>
            <geom name="lower_arm_servo" class="servo" pos="-0.1318 0.0052 0.0185" size="0.0132 0.0124 0.0185"/>
            <body name="wrist" pos="-0.1349 0.0052 0" quat="1 0 0 -1">
              <joint name="wrist_flex" range="-1.658063 1.658063"/>
              <inertial mass="0.079" pos="-0.0001033 -0.0386143 0.0281156"
                        fullinertia="3.68263e-5 2.5391e-5 2.1e-5 1.7893e-8 -5.28128e-8 3.6412e-6"/>
              <geom name="wrist_fork" pos="0 -0.016 0.019" size="0.012 0.026 0.028"/>
              <geom name="wrist_housing" pos="-0.0007 -0.042 0.02725" size="0.0163 0.02 0.02575"/>
              <body name="gripper" pos="0 -0.0611 0.0181" quat="0.0172091 -0.0172091 0.706897 0.706897">
                <joint name="wrist_roll" range="-2.743847 2.841206"/>
                <inertial mass="0.087" pos="0.0002136 0.0002451 -0.025187"
                          fullinertia="2.75087e-5 4.33657e-5 3.45059e-5 -3.35241e-7 -5.7352e-6 -5.17847e-8"/>
                <geom name="palm" class="servo" pos="0.0075 0 -0.018" size="0.0225 0.024 0.018"/>
                <geom name="fixed_finger_root" pos="-0.025 0 -0.025" size="0.01 0.018 0.019"/>
                <geom name="fixed_finger" pos="-0.021 0 -0.055" size="0.008 0.01 0.011"/>
                <geom name="fixed_finger_end" pos="-0.016 0 -0.076" size="0.005 0.007 0.01"/>
                <geom name="fixed_pad" class="pad" pos="-0.011 0 -0.0942" size="0.003 0.006 0.0102"/>
                <site name="gripperframe" pos="-0.0079 -0.0002181 -0.0981274" quat="1 0 1 0"/>
                <body name="moving_jaw_so101_v1" pos="0.0202 0.0188 -0.0234" quat="1 1 0 0">
                  <joint name="gripper" range="-0.174533 1.745329"/>
                  <inertial mass="0.012" pos="-0.001575 -0.0300244 0.0192755"
                            fullinertia="6.61427e-6 1.89032e-6 5.28738e-6 -3.19807e-7 -5.90717e-9 -1.09945e-7"/>
                  <geom name="jaw_fork" pos="-0.0005 -0.0065 0.019" size="0.0095 0.0155 0.024"/>
                  <geom name="moving_finger" pos="-0.002 -0.042 0.019" size="0.007 0.02 0.009"/>
                  <geom name="moving_pad" class="pad" pos="-0.0083 -0.072 0.019" size="0.004 0.01 0.006"/>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <!-- MuJoCo skips contact between parent and child, except where the parent is fixed to the world. -->
  <contact>
    <exclude body1="base" body2="shoulder"/>
  </contact>

  <actuator>
    <position name="shoulder_pan" joint="shoulder_pan" class="so101"/>
    <position name="shoulder_lift" joint="shoulder_lift" class="so101"/>
    <position name="elbow_flex" joint="elbow_flex" class="so101"/>
    <position name="wrist_flex" joint="wrist_flex" class="so101"/>
    <position name="wrist_roll" joint="wrist_roll" class="so101"/>
    <position name="gripper" joint="gripper" class="so101"/>
  </actuator>
</mujoco>
