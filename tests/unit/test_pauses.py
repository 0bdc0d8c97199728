"""Who may lift which pause, and what a swap agrees to, on virtual time."""

import pytest
from flights import ArmFlight, Flight

from vla_runtime import InputError
from vla_runtime.robot.pauses import Pause


def test_the_space_bar_never_undoes_an_operators_pause_by_its_first_press():
    flight = Flight()
    flight.run(20)
    flight.pilot.pause_now(Pause.OPERATOR, "someone")
    flight.pilot.toggle()
    assert not any(flight.run(30))
    with pytest.raises(InputError, match="only there"):
        flight.pilot.resume_for_operator("someone")
    flight.pilot.toggle()
    assert any(flight.run(30))


def test_a_pause_at_the_robot_wins_over_a_resume_in_the_same_tick():
    flight = Flight()
    flight.pilot.pause_now(Pause.START)

    def resume():
        with pytest.raises(InputError, match="only there"):
            flight.pilot.resume_for_operator("someone")

    flight.pilot.between_ticks(resume)
    flight.pilot.pause()
    assert not any(flight.run(30))


def test_an_operator_may_resume_after_a_long_outage_of_the_engine():
    flight = Flight()
    flight.run(20)
    flight.link.trouble = "It is gone."
    flight.run(200)
    flight.link.trouble = None
    assert not any(flight.run(30))
    flight.pilot.resume_for_operator("someone")
    assert any(flight.run(30))


@pytest.mark.parametrize("paused_at", [None, 20, 70])
def test_after_a_long_fault_of_the_hardware_only_someone_at_the_robot_may_resume(paused_at):
    flight = ArmFlight()
    for tick in range(300):
        if tick == 40:
            flight.arm.lies = iter([OSError("no power")] * 200)
        if tick == paused_at:
            flight.pilot.pause_now(Pause.OPERATOR, "someone")
        flight.run(1)
    assert flight.pilot.robot_fault is None
    with pytest.raises(InputError, match="only there"):
        flight.pilot.resume_for_operator("someone")
    flight.pilot.resume()
    assert len(set(flight.run(60))) > 1


@pytest.mark.parametrize(("replaced", "goes_on"), [(("first",), True), (("zeroth",), False), ((), False)])
def test_a_swap_agrees_only_to_the_change_that_it_made(replaced, goes_on):
    flight = Flight()
    flight.run(20)
    flight.link.fingerprint, flight.link.replaced = "second", replaced
    assert flight.run(30) == [goes_on] * 30
