"""The search for a plan: its decisions, what is measured of them, and the strategies that choose."""
