"""From a diagnosis to the smallest model that still fails."""
