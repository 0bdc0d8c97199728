"""The weights and the inputs of the checkpoints in older_lerobot/. The releases that saved them used these too."""

import numpy as np

TASK = "stack the cubes"


def draw_weights(shapes):
    """Unlike default_rng, RandomState gives the same numbers in every version of numpy."""
    noise = np.random.RandomState(0).standard_normal(100_003).astype(np.float32)  # A ResNet repeats it, to save time.
    weights = {}
    for index, (name, shape) in enumerate(sorted(shapes.items())):
        values = np.resize(np.roll(noise, 997 * index), shape)
        if name.endswith(("discretized", "initted")):  # VQ-BeT's codebook counts as trained.
            values = np.ones(shape)
        elif len(shape) > 1:
            values = values / max(np.prod(shape[1:]), 1) ** 0.5
        else:
            values = 0.1 * values + name.endswith(("weight", "running_var"))
        weights[name] = np.asarray(values, np.float32)
    return weights


def frame_and_state():
    """The frame is not square, so that a policy which resizes it must pad it."""
    random = np.random.RandomState(1)
    return random.randint(0, 256, (40, 56, 3)).astype(np.uint8), random.uniform(2, 4, 3).astype(np.float32)
