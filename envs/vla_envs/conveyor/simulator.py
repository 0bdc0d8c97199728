"""The conveyor's physics and rules."""

from functools import cached_property

import mujoco
import numpy as np
import PIL.Image

from vla_envs.conveyor import scene
from vla_envs.conveyor.camera import LIGHT, Camera
from vla_envs.conveyor.tasks import COLOURS, Task
from vla_runtime.contracts import Axis, Floats, Image, Observation, RobotSpec
from vla_runtime.errors import InputError

BLOCKS_ON_BELT = 3
MAX_TICKS = 8 * scene.RATE_HZ
SEAL_RADIUS = 0.02  # how far from the middle of a block's top the cup still seals
SEAL_GAP = 0.006
VACUUM_TICKS = 3  # from the seal to full vacuum
MAX_STEP_RAD = 0.15
PICTURE_SHAPE = (288, 512)

SPEC = RobotSpec(
    rate_hz=scene.RATE_HZ,
    axes=(
        *(Axis(name, low, high, max_step=MAX_STEP_RAD) for name, (low, high) in scene.JOINT_RANGES.items()),
        Axis("suction", 0.0, 1.0, "gripper"),
    ),
    state_names=(*scene.JOINT_RANGES, "suction", "vacuum", *(f"{name}_speed" for name in scene.JOINT_RANGES)),
    cameras={"front": (72, 128)},
)


class Conveyor:
    """The belt carries three blocks past the arm; the instruction names one of them, and a bin."""

    spec = SPEC

    def __init__(self) -> None:
        self.model = mujoco.MjModel.from_xml_string(scene.model_xml())
        self.data = mujoco.MjData(self.model)
        self.reset(0)
        self.camera = Camera(
            self.model, self.data, eye=(0, -0.95, 1.15), target=(0, 0.12, 0.13), fov_deg=49, shape=SPEC.cameras["front"]
        )

    def reset(self, seed: int, task: str | None = None) -> None:
        self._rng = rng = np.random.default_rng(seed)
        drawn = Task.draw(rng)
        self._choose_blocks(drawn if task is None else Task.parse(task))
        self.suction = False

        mujoco.mj_resetData(self.model, self.data)
        start = scene.joints_for(rng.uniform(-0.2, 0.2), rng.uniform(-0.02, 0.08), rng.uniform(0.2, 0.27))
        self.data.qpos[:4] = self.data.ctrl[:] = start
        self._lay_blocks()

    def stage(self, task: str) -> None:
        """Clears the blocks away, and sends new ones down the belt for this task. The arm stays as it is."""
        self._choose_blocks(Task.parse(task))
        self.data.eq_active[:] = False
        self.data.xfrc_applied[:] = 0
        for colour in COLOURS:
            self.data.joint(colour).qvel = 0
        self._lay_blocks()

    def state(self) -> Floats:
        sensors = [self.suction, self.vacuum]
        return np.concatenate([self.data.qpos[:4], sensors, self.data.qvel[:4]]).astype(np.float32)

    def observe(self) -> Observation:
        return Observation(images={"front": self.camera.capture()}, state=self.state(), task=self.task.text)

    def send_action(self, action: Floats) -> None:
        if np.shape(action) != (len(SPEC.axes),) or not np.isfinite(action).all():
            raise InputError(f"An action is {len(SPEC.axes)} finite numbers, not {action}.")
        self.data.ctrl[:] = np.clip(action[:4], *self.model.jnt_range[:4].T)
        self.suction = bool(action[4] > 0.5)
        self._work_cup()
        belt = self.data.joint("belt")  # a heavy slab that slides for one tick, then is put back
        belt.qpos, belt.qvel = 0.0, scene.BELT_SPEED
        mujoco.mj_step(self.model, self.data, scene.SUBSTEPS)
        mujoco.mj_kinematics(self.model, self.data)
        self.ticks += 1

    def outcome(self) -> str | None:
        for colour in self.colours:
            x, y, z = self.block_position(colour)
            if colour == self.held or z > scene.BIN_HEIGHT - scene.BLOCK_HALF:
                continue
            for name, (bin_x, bin_y) in scene.BIN_CENTRES.items():
                if max(abs(x - bin_x), abs(y - bin_y)) < scene.BIN_HALF:
                    if colour != self.task.colour:
                        return "wrong_block"
                    return "success" if name == self.task.bin else "wrong_bin"
            if colour == self.task.colour:
                return "missed" if x > scene.BELT_HALF_LENGTH else "dropped"
        return "timeout" if self.ticks >= MAX_TICKS else None

    def expert_action(self) -> Floats:
        from vla_envs.conveyor.expert import expert_action  # it imports this module

        return expert_action(self)

    def render(self) -> Image:
        view, light = self._picture_cameras
        return np.asarray(
            PIL.Image.fromarray(view.capture(light)).resize(PICTURE_SHAPE[::-1], PIL.Image.Resampling.BOX)
        )

    @property
    def vacuum(self) -> float:
        return min(self.sealed_ticks / VACUUM_TICKS, 1.0)

    def block_position(self, colour: str) -> Floats:
        """For the rules and the expert. A policy is never told."""
        return np.array(self.data.joint(colour).qpos[:3])

    @cached_property
    def _picture_cameras(self) -> tuple[Camera, Camera]:
        height, width = PICTURE_SHAPE
        shape = (height * 3 // 2, width * 3 // 2)  # scaled down afterwards, to smooth edges
        view = Camera(self.model, self.data, eye=(0.6, -1.15, 0.9), target=(0.02, 0.1, 0.19), fov_deg=51, shape=shape)
        light = Camera(self.model, self.data, eye=LIGHT, target=(0, 0.1, 0.1), fov_deg=33, shape=(480, 640))
        return view, light

    def _choose_blocks(self, task: Task) -> None:
        self.task = task
        others = self._rng.permutation([colour for colour in COLOURS if colour != task.colour])
        self.colours = tuple(map(str, self._rng.permutation([task.colour, *others[: BLOCKS_ON_BELT - 1]])))
        self.ticks = self.sealed_ticks = 0
        self.held: str | None = None

    def _lay_blocks(self) -> None:
        rng = self._rng
        for colour in COLOURS:
            self._set_present(colour, colour in self.colours)
        x = rng.uniform(-0.54, -0.46)
        for colour in self.colours:
            half_yaw, y = rng.uniform(0, np.pi / 4), rng.uniform(-0.05, 0.05)
            joint = self.data.joint(colour)
            joint.qpos = [x, y, scene.BELT_TOP + scene.BLOCK_HALF, np.cos(half_yaw), 0, 0, np.sin(half_yaw)]
            joint.qvel[0] = scene.BELT_SPEED
            x += rng.uniform(0.11, 0.16)
        mujoco.mj_forward(self.model, self.data)

    def _set_present(self, colour: str, present: bool) -> None:
        """A block that is not in this episode floats under the floor, touching nothing."""
        body = self.model.body(colour)
        geom = self.model.geom(body.geomadr[0])
        geom.contype = geom.conaffinity = int(present)
        geom.group = scene.MOVING_GROUP if present else 3
        if not present:
            self.data.joint(colour).qpos[2] = -1.0
            self.data.xfrc_applied[body.id, :3] = -self.model.opt.gravity * body.mass

    def _work_cup(self) -> None:
        if not self.suction:
            self.data.eq_active[:] = False
            self.held, self.sealed_ticks = None, 0
            return
        if self.held is None:
            cup = scene.cup_position(self.data.qpos)
            for colour in self.colours:
                dx, dy, dz = cup - self.block_position(colour)
                if np.hypot(dx, dy) < SEAL_RADIUS and 0 < dz < scene.BLOCK_HALF + SEAL_GAP:
                    self._seal(colour)
                    break
        self.sealed_ticks += self.held is not None

    def _seal(self, colour: str) -> None:
        """Welds the block to the tool where it now is."""
        tool, block, weld = self.data.body("tool"), self.data.body(colour), self.model.equality(colour)
        weld.data[:3] = 0
        weld.data[3:6] = tool.xmat.reshape(3, 3).T @ (block.xpos - tool.xpos)
        mujoco.mju_mulQuat(weld.data[6:10], tool.xquat * [1, -1, -1, -1], block.xquat)
        self.data.eq_active[weld.id] = True
        self.held = colour
