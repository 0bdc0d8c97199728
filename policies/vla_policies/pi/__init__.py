"""The network of pi0 and pi0.5, which LeRobot and openpi both save."""
