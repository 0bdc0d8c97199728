"""Robot code as written for openpi, run in that client's own environment. Its robot is at the end of a pipe."""

import json
import sys

import numpy as np
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy

address, api_key, horizon = sys.argv[1:]
client = WebsocketClientPolicy(address, api_key=api_key)
policy = ActionChunkBroker(client, int(horizon))
print(json.dumps({"numpy": np.__version__, **client.get_server_metadata()}), flush=True)
for seen in map(json.loads, sys.stdin):
    if seen["first"]:
        policy.reset()
    observation = {
        "observation/image": np.frombuffer(bytes.fromhex(seen["image"]), np.uint8).reshape(72, 128, 3),
        "observation/state": np.array(seen["state"], np.float32),
        "prompt": seen["task"],
    }
    try:
        step = policy.infer(observation)
        print(json.dumps({"action": step["actions"].tolist(), **step["speculation"]}), flush=True)
    except RuntimeError as error:
        print(json.dumps({"error": str(error)}), flush=True)
