"""Monte-Carlo values of partial solutions, and a process reward model (PRM) that predicts them."""
