"""Hands each tick to processes that write a LeRobotDataset or feed Rerun, so that the control loop never waits."""
