"""The guard: it predicts each output's error as a call runs, and falls back where that passes the budget."""
