"""The verdict and its causes. Detectors return values, and only the driver updates the diagnosis."""
