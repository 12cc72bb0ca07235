"""Finding the recipes and configs: inside the package when installed from a wheel, beside it in a checkout."""

from pathlib import Path


def get_resource_directory(name: str) -> Path:
    """Return the path of the resource directory `name`, such as "recipes"."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
