"""What the child engine runs. It answers its parent with one line of JSON: an endpoint, or a refusal."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from vla_runtime.common.addresses import Address
from vla_runtime.common.children import Parent, end_with_parent, lower_priority
from vla_runtime.common.collector import frozen_heap
from vla_runtime.config import Batching, EngineOptions
from vla_runtime.errors import DecodeError, InputError
from vla_runtime.server.config import ServeConfig
from vla_runtime.server.zeromq import Server

if TYPE_CHECKING:
    from vla_runtime.server.api.service import TextService


def main() -> None:
    parent = Parent()
    end_with_parent()
    lower_priority(5)
    try:
        import torch

        from vla_runtime.engine.fleet import Fleet
        from vla_runtime.engine.policy import PolicyRunner
        from vla_runtime.server.loop import Bell, Loop

        torch.set_num_threads(max(1, torch.get_num_threads() - 1))  # leaves the control loop a core
        options = EngineOptions(**parent.orders["options"])
        fleet = Fleet({options.policy: PolicyRunner.load(options, fingerprinted=True)}, max_robots=1)
        bell = Bell()
        texts = _load_texts(parent.orders["task_planner"], options, bell.ring)
    except (InputError, DecodeError) as error:
        parent.answer(refusal=str(error))
        return
    with Server(Address("127.0.0.1", 0)) as server, frozen_heap():
        server.fleet = fleet
        if texts:
            from vla_runtime.server.task_planner.service import PlannerService

            server.plan_goals_with(PlannerService(texts, bell.ring))
        parent.answer(endpoint=server.endpoint)
        Loop(server, list(texts.values()), ServeConfig.text_share if texts else 0).run(bell)


def _load_texts(model: str | None, options: EngineOptions, wake: Callable[[], None]) -> "dict[str, TextService]":
    if model is None:
        return {}
    from vla_runtime.server.api.service import TextService
    from vla_runtime.server.task_planner.model import check_chats
    from vla_runtime.text.model import TextModel
    from vla_runtime.text.runner import TextRunner

    runner = TextRunner(TextModel.load(model, placement=options), Batching(max_batch=1))
    check_chats(model, runner)
    return {model: TextService(runner, "auto", wake)}


if __name__ == "__main__":
    main()
