"""Checking the options that are paths, before a command does any work.

A path keeps the user's spelling, because each host has its own meaning of `~`.
"""

from typing import Any

from mpi_train.config.values import fields_of, option_of
from mpi_train.paths import readable_path, require_working_directory, writable_file, writable_folder

CHECKS = {"input": readable_path, "output_file": writable_file, "output_folder": writable_folder}


def check_paths(config: Any, is_first_host: bool = True) -> None:
    require_working_directory()
    for name, field in fields_of(config).items():
        option, value = option_of(field), getattr(config, name)
        is_in_use = value and (option.used_with is None or getattr(config, option.used_with))
        if option.path and is_in_use and (is_first_host or option.on_every_host):
            for path in [value] if isinstance(value, str) else value:
                CHECKS[option.path](path, f"--{name}")
