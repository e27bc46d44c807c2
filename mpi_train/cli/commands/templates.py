"""The `templates` command: launch scripts, Slurm templates and labellers, without a checkout."""

import shlex
from pathlib import Path

import mpi_train
from mpi_train.config.file_commands import TemplatesConfig
from mpi_train.console import logger
from mpi_train.files import write_new_files

# In a checkout, its folders are links. A wheel holds their files.
SOURCE = Path(mpi_train.__file__).parent / "templates"
USUAL_HOME = "$HOME/mpi_train"


def run(config: TemplatesConfig) -> None:
    folder = Path(config.folder).expanduser()
    home = shlex.quote(str(folder.resolve()))
    files = {
        str(path.relative_to(SOURCE)): path.read_text("utf-8").replace(USUAL_HOME, home).encode()
        for path in sorted(SOURCE.glob("*/*"))
    }
    write_new_files(folder, files)
    for name, content in files.items():
        if content.startswith(b"#!"):
            (folder / name).chmod(0o755)
    logger.info(
        f"Wrote launch/, slurm/ and labellers/ to {folder}. Every host needs the first two at that "
        "path. Start with:\n"
        f"  {shlex.quote(str(folder / 'launch/tcp.sh'))} --help"
    )
