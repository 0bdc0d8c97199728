"""What the child engine runs. It answers its parent with one line of JSON: an endpoint, or a refusal."""

import json
import os
import sys
import threading

from vla_runtime.common.addresses import Address
from vla_runtime.common.collector import frozen_heap
from vla_runtime.config import EngineOptions
from vla_runtime.errors import DecodeError, InputError
from vla_runtime.server.zeromq import Server


def main() -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a policy prints goes to standard error
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if hasattr(os, "nice"):
        os.nice(5)  # on a busy machine the control loop goes first
    try:
        import torch

        from vla_runtime.engine.engine import Engine
        from vla_runtime.engine.fleet import Fleet

        torch.set_num_threads(max(1, torch.get_num_threads() - 1))  # leaves the control loop a core
        options = EngineOptions(**json.loads(sys.argv[1]))
        fleet = Fleet({options.policy: Engine.load(options)}, max_robots=1)
    except (InputError, DecodeError) as error:
        print(json.dumps({"refusal": str(error)}), file=answer, flush=True)
        return
    with Server(Address("127.0.0.1", 0)) as server, frozen_heap():
        server.fleet = fleet
        print(json.dumps({"endpoint": server.endpoint}), file=answer, flush=True)
        while True:
            server.socket.poll(0 if fleet.busy else 1000)
            server.step()


def _end_with_parent() -> None:
    """The pipe closes however the parent ends, SIGKILL included."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    main()
