"""OpenVLA checkpoints, without their remote code."""
