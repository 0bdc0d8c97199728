"""The cell's dimensions, in metres, its MuJoCo model and the arm's kinematics. The belt runs along +x."""

import math

import numpy as np

from vla_envs.conveyor.tasks import COLOURS
from vla_runtime.contracts import Floats

RATE_HZ = 30
SUBSTEPS = 8

BELT_TOP = 0.08
BELT_HALF_LENGTH = 0.62
BELT_HALF_WIDTH = 0.095
BELT_SPEED = 0.18  # m/s
BLOCK_HALF = 0.025
BIN_CENTRES = {"left": (-0.33, 0.25), "right": (0.33, 0.25)}
BIN_HALF = 0.085
BIN_HEIGHT = 0.09

BASE_Y = 0.32
SHOULDER_HEIGHT = 0.2
LINK = 0.3  # upper arm and forearm alike
TOOL = 0.11  # wrist to the cup's lip
JOINT_RANGES = {"base": (-1.9, 1.9), "shoulder": (-0.2, 1.7), "elbow": (-2.6, -0.1), "wrist": (-0.6, 2.0)}  # rad

MOVING_GROUP = 1  # geoms that a camera casts for each frame; group 0 stands still and group 3 is unseen
BLOCK_RGB = {
    "red": "0.92 0.18 0.16",
    "green": "0.16 0.75 0.3",
    "blue": "0.16 0.42 0.95",
    "yellow": "0.98 0.85 0.15",
    "purple": "0.7 0.28 0.85",
}


def cup_position(joints: Floats) -> Floats:
    base, shoulder, elbow, wrist = joints[:4]
    pitch = shoulder + elbow + wrist
    reach = LINK * (math.cos(shoulder) + math.cos(shoulder + elbow)) + TOOL * math.sin(pitch)
    height = SHOULDER_HEIGHT + LINK * (math.sin(shoulder) + math.sin(shoulder + elbow)) - TOOL * math.cos(pitch)
    return np.array([reach * math.sin(base), BASE_Y - reach * math.cos(base), height])


def joints_for(x: float, y: float, z: float) -> Floats:
    """The elbow-up pose with the cup pointing down at a point, or as near to it as the arm reaches."""
    reach, rise = math.hypot(x, BASE_Y - y), z + TOOL - SHOULDER_HEIGHT
    half_bend = math.acos(min(math.hypot(reach, rise) / (2 * LINK), 0.98))
    shoulder = math.atan2(rise, reach) + half_bend
    return np.array([math.atan2(x, BASE_Y - y), shoulder, -2 * half_bend, 2 * half_bend - shoulder])


def _bin(x: float, y: float) -> str:
    half, rise, wall = BIN_HALF, BIN_HEIGHT / 2, 0.005
    walls = "".join(
        f'<geom class="bin" pos="{x + dx * half} {y + dy * half} {rise}" '
        f'size="{wall + abs(dy) * half} {wall + abs(dx) * half} {rise}"/>'
        for dx, dy in ((1, 0), (-1, 0), (0, 1), (0, -1))
    )
    return f'{walls}<geom class="bin" pos="{x} {y} 0" size="{half} {half} {wall}"/>'


def _block(colour: str) -> str:
    return (
        f'<body name="{colour}"><freejoint name="{colour}"/><geom type="box" group="{MOVING_GROUP}" mass="0.05" '
        f'size="{BLOCK_HALF} {BLOCK_HALF} {BLOCK_HALF}" rgba="{BLOCK_RGB[colour]} 1"/></body>'
    )


def model_xml() -> str:
    joint = {
        name: f'<joint name="{name}" range="{low} {high}" axis="{"0 0 1" if name == "base" else "-1 0 0"}"/>'
        for name, (low, high) in JOINT_RANGES.items()
    }
    length, width = BELT_HALF_LENGTH, BELT_HALF_WIDTH
    return f"""
<mujoco model="conveyor">
  <compiler angle="radian"/>
  <option timestep="{1 / (RATE_HZ * SUBSTEPS)}" integrator="implicitfast"/>
  <default>
    <default class="bin"><geom type="box" rgba="0.47 0.55 0.62 1"/></default>
    <default class="frame"><geom type="box" rgba="0.72 0.74 0.78 1" contype="0" conaffinity="0"/></default>
    <default class="arm">
      <joint armature="0.05"/>
      <geom type="capsule" group="{MOVING_GROUP}" rgba="0.97 0.97 0.98 1" contype="0" conaffinity="0" density="300"/>
      <default class="hub"><geom type="cylinder" rgba="0.17 0.2 0.26 1"/></default>
    </default>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1" rgba="0.87 0.86 0.83 1"/>
    <geom name="belt_skin" class="frame" pos="0 0 {BELT_TOP - 0.02}" size="{length} {width} 0.02"
          rgba="0.2 0.21 0.23 1"/>
    <geom class="frame" pos="0 {width + 0.008} {BELT_TOP - 0.024}" size="{length + 0.01} 0.008 0.026"/>
    <geom class="frame" pos="0 {-width - 0.008} {BELT_TOP - 0.024}" size="{length + 0.01} 0.008 0.026"/>
    <geom class="frame" pos="{length - 0.1} 0 0.016" size="0.02 {width + 0.012} 0.016"/>
    <geom class="frame" pos="{0.1 - length} 0 0.016" size="0.02 {width + 0.012} 0.016"/>
    <geom class="hub" group="0" pos="0 {BASE_Y} 0.025" size="0.075 0.025"/>
    {"".join(_bin(*centre) for centre in BIN_CENTRES.values())}
    <body name="base" pos="0 {BASE_Y} {SHOULDER_HEIGHT}" childclass="arm" gravcomp="1">
      {joint["base"]}
      <geom type="cylinder" fromto="0 0 -0.15 0 0 -0.01" size="0.046"/>
      <body gravcomp="1">
        {joint["shoulder"]}
        <geom class="hub" fromto="-0.055 0 0 0.055 0 0" size="0.043"/>
        <geom fromto="0 0 0 0 {-LINK} 0" size="0.028"/>
        <body pos="0 {-LINK} 0" gravcomp="1">
          {joint["elbow"]}
          <geom class="hub" fromto="-0.04 0 0 0.04 0 0" size="0.034"/>
          <geom fromto="0 0 0 0 {-LINK} 0" size="0.02"/>
          <body name="tool" pos="0 {-LINK} 0" gravcomp="1">
            {joint["wrist"]}
            <geom class="hub" fromto="-0.028 0 0 0.028 0 0" size="0.024"/>
            <!-- The stem is rigid; the cup's last 2 cm are a bellows, which gives way. -->
            <geom fromto="0 0 0 0 0 {0.03 - TOOL}" size="0.01" contype="1"/>
            <geom class="hub" fromto="0 0 {0.016 - TOOL} 0 0 {-TOOL}" size="0.015"/>
          </body>
        </body>
      </body>
    </body>
    <body name="belt" pos="0 0 {BELT_TOP - 0.02}">
      <joint name="belt" type="slide" axis="1 0 0"/>
      <geom type="box" group="3" size="{length} {width} 0.02" mass="1000"/>
    </body>
    {"".join(map(_block, COLOURS))}
  </worldbody>
  <equality>{"".join(f'<weld name="{c}" body1="tool" body2="{c}" active="false"/>' for c in COLOURS)}</equality>
  <actuator>{"".join(f'<position joint="{name}" kp="600" kv="22"/>' for name in JOINT_RANGES)}</actuator>
</mujoco>"""
