"""vla robot"""

from typing import Any, TextIO

from vla_runtime.cli import options as shared
from vla_runtime.cli.options import Options, Result
from vla_runtime.errors import InputError


def register(commands: Any) -> None:
    parser = shared.add_command(commands, "robot", "Drive a robot with a policy that `vla serve` runs.", run, show)
    parser.add_argument("--robot", metavar="TYPE", help="a LeRobot type, a simulator's name or module:factory")
    parser.add_argument("--task", metavar="TEXT", help="the instruction")
    shared.add_goal(parser, "a --model of the server (default: its only one)")
    parser.add_argument("--config", metavar="FILE", help="TOML, with any of these options, and limits")
    shared.add_table(parser, "--option", "options", "for the driver, as in port=/dev/ttyACM0")
    parser.add_argument("--teleop", metavar="TYPE", help="a LeRobot teleoperator, with which Tab takes over")
    shared.add_table(parser, "--teleop-option", "teleop_options", "for the teleoperator, as in port=/dev/ttyACM1")
    shared.add_table(parser, "--rename-camera", "rename_cameras", None, "ROBOT'S=POLICY'S", plain=True)
    about = "how to bring frames to the policy's size, as its training data was (default: they must have it)"
    parser.add_argument("--resize-cameras", choices=("stretch", "crop", "pad"), help=about)
    shared.add_server(parser)
    parser.add_argument("--name", help="lets `vla fleet` pause, resume and retask it; with keys, its key's name")
    parser.add_argument("--wait", action="store_true", help="wait for the engine, however long it takes")
    parser.add_argument("--start-paused", action="store_true", help="hold until resumed, here or by `vla fleet`")
    shared.add_event_log(parser)
    parser.add_argument("--policy", metavar="NAME", help="default: the server's one that fits this robot")
    parser.add_argument("--rate-hz", type=int, metavar="N", help="for a driver with no rate of its own (default: 30)")
    parser.add_argument("--execution", choices=("async", "sync"), help="sync is stop-and-go (default: async)")
    parser.add_argument("--duration-s", type=float, metavar="S", help="default: until q or Ctrl-C")
    parser.add_argument("--dry-run", action="store_true", help="do everything but send commands")
    parser.add_argument("--check", action="store_true", help="only check the driver; needs no server")
    parser.add_argument("--home", action="store_true", help="after q or the duration, go back to the first pose")
    parser.add_argument("--release", action="store_true", help="release the motors at the end without asking")
    shared.add_recording(parser)


def run(options: Options, stream: TextIO | None) -> Result:
    from vla_runtime.robot import run as running
    from vla_runtime.robot.config import make_config

    if options.pop("check", False):
        return _check(options)
    return running.run(make_config(options.pop("config", None), options), may_exit=True)


def show(result: Result) -> str:
    if "conforms" in result:
        return "The driver conforms."
    names = ["moving", "starved", "limited"]
    if result["teleoperated_ticks"]:
        names.append("teleoperated")
    counts = ", ".join(f"{result[f'{name}_ticks']} {name}" for name in names)
    sentences = [f"{result['ticks']} ticks: {counts}."]
    if result["goal_state"] == "met":
        sentences.append(f"The planner says that the goal is met. Tasks done: {len(result['tasks_done'])}.")
    if result["dry_run"]:
        sentences.append("A dry run: nothing was sent.")
    return " ".join(sentences)


def _check(options: Options) -> Result:
    from vla_runtime.robot.config import make_config
    from vla_runtime.robot.conformance import problems_of
    from vla_runtime.robot.drivers import make_driver
    from vla_runtime.robot.limits import configured

    settings = make_config(options.pop("config", None), options)
    driver = make_driver(settings.robot, settings.options, settings.rate_hz)
    if problems := problems_of(driver, configured(driver.spec, settings.limits), send=not settings.dry_run):
        raise InputError(" ".join(problems))
    return {"conforms": True}
