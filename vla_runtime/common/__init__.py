"""What every layer may use: clocks, addresses, plug-ins, checkpoints, the hub and output folders. Needs no torch."""
