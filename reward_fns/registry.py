"""The task registry: it maps a row's `data_source` to a built-in task or to a plug-in from an entry point."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from .reasoning import THINK_TAG_VALUES
from .result import Result, normalize_result

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "verl_puzzles.tasks"
MAX_CACHED_DATA_SOURCES = 4096


@dataclass(frozen=True)
class TaskSpec:
    """A task's entry in the registry.

    Attributes:
        name: The task's name.
        data_source_prefix: The task scores each row whose `data_source` starts with it.
        compute_score: A verl reward function of `data_source`, `solution_str`, `ground_truth`, `extra_info` and the
            keyword arguments in `options`. It returns a float, or a dict with `score`.
        options: The allowed values of each option.
        is_correct_lenient: A function of the text after the reasoning and `ground_truth`. It returns whether the text
            gives the correct answer in a notation that `compute_score` rejects.
        builder: The "module:attribute" of the task's `data_builders.task.Task`, which `data_builders` loads.
        data_source_pattern: For a built-in task, a regular expression for further `data_source` values. It must match
            the entire value, and applies only if no task's prefix matches.
    """

    name: str
    data_source_prefix: str
    compute_score: Callable[..., Any]
    options: Mapping[str, tuple[Any, ...]] = field(default_factory=dict, hash=False)
    is_correct_lenient: Callable[[str, Any], bool] | None = None
    builder: str | None = None
    data_source_pattern: str | None = None


class PluginError(ValueError):
    """An entry point in `ENTRY_POINT_GROUP` is invalid, or its name is registered twice."""


class TaskRegistry:
    """The built-in tasks and the plug-ins. The first lookup scans entry points; a plug-in is imported on first use."""

    def __init__(self, built_in_specs: Iterable[TaskSpec]) -> None:
        self._built_in_specs = {spec.data_source_prefix: spec for spec in built_in_specs}
        self.built_in_names = tuple(spec.name for spec in self._built_in_specs.values())
        self.built_in_options = _merge_options(self._built_in_specs.values())
        self.clear_cache()

    def clear_cache(self) -> None:
        """Make the next lookup scan the entry points again, such as after a change to `sys.path`."""
        self._entry_points: dict[str, list[EntryPoint]] | None = None
        self._specs_by_prefix: dict[str, TaskSpec] = {}
        self._specs_by_data_source: dict[str, TaskSpec] = {}

    def find_task_spec(self, data_source: str) -> TaskSpec | None:
        """Return the task with the longest prefix of `data_source`, or None. An invalid plug-in raises PluginError."""
        if not isinstance(data_source, str):
            return None
        if spec := self._specs_by_data_source.get(data_source):
            return spec
        prefix = max(filter(data_source.startswith, self._list_prefixes()), key=len, default=None)
        for spec in self._built_in_specs.values():
            if prefix is None and spec.data_source_pattern and re.fullmatch(spec.data_source_pattern, data_source):
                prefix = spec.data_source_prefix
        if prefix is None:
            return None
        spec = self._load_spec(prefix)
        if len(self._specs_by_data_source) < MAX_CACHED_DATA_SOURCES:
            self._specs_by_data_source[data_source] = spec
        return spec

    def get_task_spec(self, data_source: str) -> TaskSpec:
        """Return the task with the longest prefix of `data_source`. Raises ValueError if there is none."""
        if spec := self.find_task_spec(data_source):
            return spec
        prefixes = " or ".join(map(repr, self._list_prefixes()))
        raise ValueError(
            f"Unknown data_source {data_source!r}: it must start with {prefixes}. Convert the file with "
            f"`verl-puzzles data import`, or register its task in the entry-point group {ENTRY_POINT_GROUP}."
        )

    def list_task_specs(self) -> list[TaskSpec]:
        """Return the built-in tasks, then the plug-ins by name. An invalid plug-in raises PluginError."""
        return [self._load_spec(prefix) for prefix in self._list_prefixes()]

    def check_options(self, spec: TaskSpec, options: Mapping[str, Any]) -> None:
        """Raise ValueError unless each of `options` is valid: for `spec` if it declares it, else for any task."""
        for option, value in options.items():
            if option in spec.options:
                allowed_values = spec.options[option]
            elif value in self.built_in_options.get(option, ()):
                continue  # without importing any plug-in
            elif option in (all_options := _merge_options(self.list_task_specs())):
                allowed_values = all_options[option]
            else:
                raise ValueError(f"Unknown reward option {option!r}: the options are {', '.join(all_options)}.")
            if value not in allowed_values:
                choices = ", ".join(map(str, allowed_values))
                raise ValueError(f"Unknown reward {option} {value!r}: choose one of {choices}.")

    def _list_prefixes(self) -> list[str]:
        return list(dict.fromkeys([*self._built_in_specs, *sorted(self._scan_entry_points())]))

    def _scan_entry_points(self) -> "dict[str, list[EntryPoint]]":
        if self._entry_points is None:
            from importlib.metadata import entry_points  # slower to import than this package

            entries: dict[str, list[EntryPoint]] = {}
            for entry in entry_points(group=ENTRY_POINT_GROUP):
                entries.setdefault(entry.name, []).append(entry)
            self._entry_points = entries
        return self._entry_points

    def _load_spec(self, prefix: str) -> TaskSpec:
        if prefix not in self._specs_by_prefix:
            entries = self._scan_entry_points().get(prefix, [])
            is_built_in = prefix in self._built_in_specs or prefix in self.built_in_names
            owners = ["the built-in task"] * is_built_in + [_describe_entry(entry) for entry in entries]
            if len(owners) > 1:
                raise PluginError(
                    f"The task {prefix!r} is registered more than once: {' and '.join(owners)}. Rename the entry "
                    f"point in {ENTRY_POINT_GROUP}, or uninstall its package."
                )
            self._specs_by_prefix[prefix] = _load_plugin(entries[0]) if entries else self._built_in_specs[prefix]
        return self._specs_by_prefix[prefix]


def _merge_options(specs: Iterable[TaskSpec]) -> dict[str, tuple[Any, ...]]:
    options: dict[str, tuple[Any, ...]] = {}
    for spec in specs:
        for option, values in spec.options.items():
            options[option] = tuple(dict.fromkeys([*options.get(option, ()), *values]))
    return options | {"think_tag": THINK_TAG_VALUES}


def _describe_entry(entry: "EntryPoint") -> str:
    return f"{entry.value} from the package {entry.dist.name if entry.dist else 'unknown'}"


def _load_plugin(entry: "EntryPoint") -> TaskSpec:
    """Import `entry`, and wrap its function so that it receives only its own options and returns a `Result`."""
    prefix = f"Cannot load the task {entry.name!r} ({_describe_entry(entry)})"
    try:
        target = entry.load()
    except (Exception, SystemExit) as error:  # the plug-in is the user's code
        raise PluginError(f"{prefix}: {type(error).__name__}: {error}. Fix or uninstall the package.") from error
    spec = TaskSpec(entry.name, entry.name, target) if callable(target) else target
    # Not isinstance: a copy of this package that verl loads by file path has its own TaskSpec class.
    if type(spec).__name__ != TaskSpec.__name__ or not callable(spec.compute_score):
        raise PluginError(f"{prefix}: expected a scoring function or a TaskSpec with one, got {target!r:.80}.")
    if not spec.name == spec.data_source_prefix == entry.name:
        raise PluginError(f"{prefix}: set its name and data_source_prefix to the entry point's name, {entry.name!r}.")

    def compute_score(
        data_source: str, solution_str: str, ground_truth: object, extra_info: object = None, **options: Any
    ) -> Result:
        result = spec.compute_score(
            data_source=data_source,
            solution_str=solution_str,
            ground_truth=ground_truth,
            extra_info={} if extra_info is None else extra_info,  # verl always passes a dict
            **{option: value for option, value in options.items() if option in spec.options},
        )
        return normalize_result(result, spec.name)

    return replace(spec, compute_score=compute_score)
