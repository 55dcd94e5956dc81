"""Error metrics, the noise model and the thresholds behind a verdict."""
