"""The README.md of a dataset directory: split metadata for `datasets`, and the overrides that verl needs."""

import glob
import hashlib
import json
import os
import shlex
from pathlib import Path
from typing import Any

import yaml

from data_builders.manifest import Manifest

# verl always applies a chat template. This one passes the messages' text through unchanged.
RAW_TEXT_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"

_USAGE = """\
Install verl-puzzles on every node, for the reward. Then add these overrides to your own command for verl 0.10.0, with
`DATA` set to this directory. `python -m verl.trainer.main_ppo` starts only on Python 3.12 and 3.13, because Hydra
1.3.8's argument parser fails on 3.14; there, pass the same overrides to `verl-puzzles verl OVERRIDES...`.

```bash
{overrides}
```

- Keep the `reward.` prefix. verl accepts the older top-level `custom_reward_function.*` keys and ignores them.
- A prompt longer than `data.max_prompt_length` raises an error in verl. `data.filter_overlong_prompts=True` drops its
  row, from validation too. `verl-puzzles data show FILE --model MODEL --all-rows` gives the exact lengths.
- GRPO needs `actor_rollout_ref.rollout.n` of 2 or more. verl's default of 1 leaves a group no baseline.
- Accuracy is `val-core/<data_source>/acc/mean@1`. verl's `best@k` is not pass@k.
- {prompt_note}"""
_RAW_TEXT_NOTE = (
    "The prompts are plain text to be continued, so the template above adds no chat markup. Such a model may write\n"
    "  on after its answer, and verl has no setting for a stop string; the verl-puzzles recipes add one."
)
_CHAT_NOTE = "To turn Qwen3's thinking off, add `+data.apply_chat_template_kwargs.enable_thinking=False`."
# Manifests of version 0.1.0 have no `card_sha256`. These are the digests of that version's usage section without its
# overrides, for raw-text and for chat prompts.
_VERSION_0_1_USAGE_DIGESTS = {
    "9dd6317230a3f702fb35f0ed11f5135c1dd942749011ddf93acba7cad451850d",
    "a248baf14e4fd7aee4470e392137c907291d0e054b3379d72f4e36502229acde",
}


def render_card(manifest: Manifest) -> str:
    """Return the README.md text for `manifest`."""
    prompt_note = _RAW_TEXT_NOTE if manifest["verl"]["raw_text"] else _CHAT_NOTE
    usage = _USAGE.format(overrides=_format_overrides(manifest), prompt_note=prompt_note)
    return f"{_render_description(manifest)}{usage}\n"


def is_card_edited(path: Path, manifest: Manifest | None) -> bool:
    """Return whether `path` exists and is not the card that was written with `manifest`."""
    if manifest is None or not path.is_file():
        return os.path.lexists(path)
    content = path.read_bytes()
    if "card_sha256" in manifest:
        return bool(hashlib.sha256(content).hexdigest() != manifest["card_sha256"])
    description, overrides = _render_description(manifest).encode(), _format_overrides(manifest).encode()
    usage_digest = hashlib.sha256(content.removeprefix(description).replace(overrides, b"", 1)).hexdigest()
    return not (content.startswith(description) and overrides in content and usage_digest in _VERSION_0_1_USAGE_DIGESTS)


def _render_description(manifest: Manifest) -> str:
    configs = _list_configs(manifest)
    about = dict.fromkeys((part["title"], part["description"].strip()) for part in manifest["about"])
    header = yaml.safe_dump({"pretty_name": manifest["about"][0]["title"], "configs": configs}, sort_keys=False)
    sections = [
        f"---\n{header}---",
        *(f"# {title}\n\n{description}" for title, description in about),
        "## Splits",
        _render_split_table(manifest),
        "`manifest.json` has each file's SHA-256, and the options and library versions that built it.",
        *_render_loading_example(configs),
        "## Training with verl",
    ]
    return "".join(f"{section}\n\n" for section in sections)


def _format_overrides(manifest: Manifest) -> str:
    """One shell word for each override, one per line."""
    settings = manifest["verl"]
    overrides = [
        _format_files_override("data.train_files", settings["train_files"], "YOUR_TRAINING_FILE"),
        _format_files_override("data.val_files", settings["val_files"], "YOUR_VALIDATION_FILE"),
        f"data.max_prompt_length={settings['max_prompt_length']}",
        "data.filter_overlong_prompts=False",
        "reward.custom_reward_function.path=pkg://reward_fns",
        "reward.custom_reward_function.name=compute_score",
        "algorithm.adv_estimator=grpo",
        "actor_rollout_ref.rollout.n=8",
    ]
    if settings["raw_text"]:
        overrides.append(shlex.quote(f'actor_rollout_ref.model.custom_chat_template="{RAW_TEXT_TEMPLATE}"'))
    return " \\\n".join(overrides)


def _format_files_override(key: str, files: list[str], placeholder: str) -> str:
    if not files:
        return f"{key}={placeholder}"
    escapes = str.maketrans({"'": "\\\\'", '"': '\\"', "$": "\\$", "`": "\\`"})
    paths = ",".join(f"'$DATA/{file.translate(escapes)}'" for file in files)
    return f'"{key}=[{paths}]"'


def _list_configs(manifest: Manifest) -> list[dict[str, Any]]:
    """`datasets` requires one schema per config and no empty split, so each additional schema gets its own config."""
    by_schema: dict[str, list[dict[str, str]]] = {}
    for name, split in manifest["splits"].items():
        if split["rows"]:
            by_schema.setdefault(split["schema"], []).append({"split": name, "path": glob.escape(split["file"])})
    return [
        {"config_name": files[0]["split"] if index else "default", "data_files": files}
        for index, files in enumerate(by_schema.values())
    ]


def _render_loading_example(configs: list[dict[str, Any]]) -> list[str]:
    calls = []
    for config in configs:
        name = "" if config["config_name"] == "default" else f"{json.dumps(config['config_name'])}, "
        calls.append(f"load_dataset(DATA, {name}split={json.dumps(config['data_files'][-1]['split'])})")
    return ["\n".join(["```python", "from datasets import load_dataset", "", *calls, "```"])] if calls else []


def _render_split_table(manifest: Manifest) -> str:
    lines = ["| split | file | rows | `data_source` |", "|---|---|---:|---|"]
    for name, split in manifest["splits"].items():
        sources = ", ".join(map(_format_code, split["data_sources"]))
        lines.append(f"| {_format_code(name)} | {_format_code(split['file'])} | {split['rows']:,} | {sources} |")
    return "\n".join(lines)


def _format_code(text: str) -> str:
    """File names and sources come from users, and must stay text in a table cell."""
    return "`" + " ".join(text.replace("`", "'").replace("|", "\\|").split()) + "`"
