"""The `properties` command: from models and structures to a page and a JSON file."""

from pathlib import Path

from mpi_train.config.option import check_paths
from mpi_train.config.properties import PropertiesConfig
from mpi_train.console import logger
from mpi_train.session import Session
from mpi_train.workflows.properties.calculation import calculate_properties, require_extra
from mpi_train.workflows.properties.models import models_to_compare
from mpi_train.workflows.properties.output import PAGE, summary_text, write_properties
from mpi_train.workflows.properties.references import parse_references
from mpi_train.workflows.properties.structures import read_structures


def run(session: Session, config: PropertiesConfig) -> None:
    world, log = session.world, session.log
    world.each(require_extra)
    world.on_root(lambda: check_paths(config))
    structures = world.from_root(lambda: read_structures(config.structure_path, config))
    references = world.from_root(lambda: parse_references(config.reference, structures))
    models = world.from_root(lambda: models_to_compare(config.load_model_path, config.show_start))
    device = session.device_for(config)
    log.relay_warnings()
    results = calculate_properties(world, models, structures, config, device)
    log.relay_warnings()

    def finish() -> None:
        folder = Path(config.output).expanduser()
        logger.info(summary_text(results, references))  # first, in case the disk is full
        write_properties(folder, results, references, config)
        logger.info(f"The plots are in {folder / PAGE}")

    world.on_root(finish)
