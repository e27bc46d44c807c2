"""How pip reaches its index. `pip download` ignores what is set up under `[install]`."""

import configparser
import os
import re
import subprocess

# Only the way to the index. Rules such as `user` or `target` must not apply to a download.
NETWORK_OPTIONS = {
    *("index-url", "extra-index-url", "no-index", "find-links", "trusted-host"),
    *("proxy", "no-proxy-env", "cert", "client-cert", "keyring-provider", "timeout"),
    *("use-feature", "use-deprecated"),  # which choose the store of certificates
}
ALIASES = {"pypi-url": "index-url", "default-timeout": "timeout"}
FILE_KINDS = ("global", "user", "site", "env")  # a later one overrides an earlier one
# These would confine `pip config` to one kind of file, or silence it.
LISTING_OVERRIDES = {"PIP_GLOBAL": "0", "PIP_USER": "0", "PIP_SITE": "0", "PIP_QUIET": "0"}


def install_variables(pip: list[str], timeout: float) -> dict[str, str]:
    """The settings of `[install]` as variables, which keeps credentials off the command line.

    As in pip, they override `[global]`, and give way to `[download]` and to the user's variables.
    """
    sections: dict[str, dict[str, str]] = {"install": {}, "download": {}}
    for path in _files(pip, timeout):
        file = configparser.RawConfigParser()
        file.read(path)
        for name in filter(file.has_section, sections):
            sections[name] |= {_option(key): value for key, value in file.items(name)}
    variables = {key[4:]: value for key, value in os.environ.items() if key.startswith("PIP_")}
    taken = {_option(key) for own in (variables, sections["download"]) for key in own if own[key]}
    return {
        f"PIP_{option.upper().replace('-', '_')}": value
        for option, value in sections["install"].items()
        if value and option in NETWORK_OPTIONS - taken
    }


def _files(pip: list[str], timeout: float) -> list[str]:
    """pip's own list of values will not do: newer releases sort it by the files' names."""
    done = subprocess.run(
        [*pip, "config", "list", "--verbose"],
        env=os.environ | LISTING_OVERRIDES,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=timeout,
    )
    if done.returncode:  # such as for a file that it cannot parse, which ends the download too
        return []
    found = re.findall(r"For variant '(\w+)', will try loading '(.*)'", done.stdout)
    return [path for kind in FILE_KINDS for own, path in found if own == kind]


def _option(key: str) -> str:
    name = key.lower().replace("_", "-").removeprefix("--")
    return ALIASES.get(name, name)
