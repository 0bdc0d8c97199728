"""pi0 and pi0.5 as openpi saves and serves them."""
