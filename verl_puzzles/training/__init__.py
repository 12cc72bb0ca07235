"""From a recipe's overrides to an exported adapter."""
