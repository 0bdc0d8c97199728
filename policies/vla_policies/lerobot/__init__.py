"""LeRobot's policies, through its own classes and processors."""
