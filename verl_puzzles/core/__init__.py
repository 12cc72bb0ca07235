"""What every other package of verl_puzzles shares. Nothing here imports torch at module level."""
