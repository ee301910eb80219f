"""The build backend: maturin's, with NCCL's plugins added to the wheel.

maturin builds one library. The plugins cannot share it, because programs that are not Python load them too.
"""

import argparse
import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin
from maturin import build_sdist, get_requires_for_build_sdist, get_requires_for_build_wheel

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

get_requires_for_build_editable = get_requires_for_build_wheel
PLUGIN = Path("crates/python/rankwire/librankwire_nccl.so")
Settings = Mapping[str, Any] | None


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    _add_plugin(config_settings)
    return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _add_plugin(config_settings)
    return str(maturin.build_editable(wheel_directory, config_settings, metadata_directory))


def _add_plugin(config_settings: Settings) -> None:
    """Builds the library for the profile and target that maturin is given, and puts it where maturin includes it."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--profile", default="release")
    parser.add_argument("--target")
    options, _ = parser.parse_known_args(maturin.get_maturin_pep517_args(config_settings))
    # Where Rust is missing, maturin installs one for this build. Only this private call of its finds that one.
    environment = getattr(maturin, "_get_env", lambda: None)() or os.environ
    command = ["cargo", "build", "--locked", "--package=rankwire-nccl", f"--profile={options.profile}"]
    command += [f"--target={options.target}"] if options.target else []
    messages = subprocess.check_output([*command, "--message-format=json-render-diagnostics"], env=environment)
    files = (file for line in messages.splitlines() for file in json.loads(line).get("filenames", []))
    shutil.copy(next(file for file in files if Path(file).name == PLUGIN.name), PLUGIN)
