"""Locating a runtime's own bugs, by exposing its inner tensors."""
