"""Datasets from the generators of reasoning-gym."""
