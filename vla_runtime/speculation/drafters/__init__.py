"""Those who guess what the target will say."""
