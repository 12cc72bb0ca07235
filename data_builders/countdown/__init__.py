"""Countdown: use every number exactly once, with + - * / and parentheses, to make the target."""
