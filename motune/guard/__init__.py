"""The run-time accuracy guard: code compiled into a program that predicts each output's error during every call.

Where a prediction exceeds the user's error budget, the call falls back to full precision. `model` propagates the errors
through the graph, `observation` reads its predictions during tuning, `calibration` turns those into limits, and
`insertion` adds the checks against the limits. The other modules hold the model's rules and building blocks.
"""
