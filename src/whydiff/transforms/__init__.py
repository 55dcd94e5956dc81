"""Repairs, and the graph transformations that apply them."""
