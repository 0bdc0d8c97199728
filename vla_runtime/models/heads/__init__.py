"""Head drafters: networks of a layer or a few that guess from the target's own hidden states."""
