"""Puzzles in, verl parquet out. Nothing here imports torch."""
