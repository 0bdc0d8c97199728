"""`vla replay`: a policy in open loop, on the observations of a LeRobotDataset."""
