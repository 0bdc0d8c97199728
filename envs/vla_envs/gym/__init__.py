"""Gymnasium environments and LeRobot's environment configs, as simulators."""
