"""Knights and Knaves: reasoning_gym's puzzles, drawn fast, kept free of leaks and written for verl."""
