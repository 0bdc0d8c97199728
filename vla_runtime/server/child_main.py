"""What the child engine runs. It answers its parent with one line of JSON: an endpoint, or a refusal."""

from vla_runtime.common.addresses import Address
from vla_runtime.common.children import Parent, end_with_parent, lower_priority
from vla_runtime.common.collector import frozen_heap
from vla_runtime.config import EngineOptions
from vla_runtime.errors import DecodeError, InputError
from vla_runtime.server.zeromq import Server


def main() -> None:
    parent = Parent()
    end_with_parent()
    lower_priority(5)
    try:
        import torch

        from vla_runtime.engine.fleet import Fleet
        from vla_runtime.engine.policy import PolicyRunner
        from vla_runtime.server.loop import Loop

        torch.set_num_threads(max(1, torch.get_num_threads() - 1))  # leaves the control loop a core
        options = EngineOptions(**parent.orders)
        fleet = Fleet({options.policy: PolicyRunner.load(options, fingerprinted=True)}, max_robots=1)
    except (InputError, DecodeError) as error:
        parent.answer(refusal=str(error))
        return
    with Server(Address("127.0.0.1", 0)) as server, frozen_heap():
        server.fleet = fleet
        parent.answer(endpoint=server.endpoint)
        Loop(server).run()


if __name__ == "__main__":
    main()
