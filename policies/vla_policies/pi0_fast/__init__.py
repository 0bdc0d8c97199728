"""LeRobot's pi0_fast, through the decoding core."""
