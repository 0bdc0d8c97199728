"""Asks for one chunk as openpi's example for a robot does. It runs in the environment of openpi's client."""

import json
import sys

import numpy as np
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.image_tools import resize_with_pad
from openpi_client.websocket_client_policy import WebsocketClientPolicy

address, robot, file, prompt = sys.argv[1:]
seen = np.load(file)
state = seen["state"]
frames = list(resize_with_pad(seen["frames"], 224, 224))
client = WebsocketClientPolicy(address)
if robot == "droid":
    observation = {"observation/exterior_image_1_left": frames[0], "observation/wrist_image_left": frames[1]}
    observation |= {"observation/joint_position": state[:7], "observation/gripper_position": state[7:]}
    actions = client.infer(observation | {"prompt": prompt})["actions"]
elif robot == "libero":
    observation = {"observation/image": frames[0], "observation/wrist_image": frames[1], "observation/state": state}
    actions = client.infer(observation | {"prompt": prompt})["actions"]
else:
    # ALOHA's examples send no prompt and put the channels first. The real robot has a camera that no policy reads.
    names = ["cam_high", "cam_left_wrist", "cam_right_wrist"][: len(frames)]
    images = {name: frame.transpose(2, 0, 1) for name, frame in zip(names, frames, strict=True)}
    if len(frames) > 1:
        images["cam_low"] = np.zeros_like(images["cam_high"])
    broker = ActionChunkBroker(client, 25)
    actions = np.stack([broker.infer({"state": state, "images": images})["actions"] for _ in range(25)])
print(json.dumps({"actions": actions.tolist(), "metadata": client.get_server_metadata()}))
