#!/usr/bin/env bash
# The first thing to run on a rented GPU: a few steps of a recipe at its real sizes, then resume, export, evaluation
# and report. Writes acceptance.json, with peak memory and the projected time of the full run.
#   [HARDWARE=...] [OUT=dir] bash scripts/acceptance.sh [RECIPE [verl overrides ...]]
set -euo pipefail
ROOT=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")

if [[ ${HARDWARE:-} == cpu ]]; then bash "$ROOT/scripts/setup.sh" cpu; else bash "$ROOT/scripts/setup.sh"; fi
exec "$ROOT/.venv/bin/verl-puzzles" acceptance --out "${OUT:-runs/acceptance-$(date +%Y%m%d-%H%M%S)}" "$@"
