"""The review of the labels that the student will be judged by."""

import numpy as np

from mpi_train.config.distill import DistillConfig
from mpi_train.errors import InputError
from mpi_train.inference.committee import find_models
from mpi_train.session import Session
from mpi_train.startup.intake import review_data
from mpi_train.workflows.distill.given_data import GivenData


def reviewed(session: Session, config: DistillConfig, data: GivenData) -> GivenData:
    """Collective. Refuses what a fine-tuning of the teacher on those files would refuse."""
    if not data.labelled:
        return data
    world, (first, rows) = session.world, next(iter(data.labelled.values()))
    fine_tuning = config.for_review(
        world.from_root(lambda: find_models(config.load_model_path)[0]),
        list(data.labelled),
        np.any(first.has_label[rows], axis=0).tolist(),
    )
    session.watchdog.activity = "the review of the labels"
    try:
        device, stop = session.device_for(config), session.stop_if_asked
        intake = review_data(world, device, fine_tuning, stop, needs_labels=False)
    except InputError as error:
        raise InputError(
            f"{error}\nThe student is judged by these labels, so they are checked as in train. Of "
            "its options, distill has --accept and those for reading data."
        ) from None
    return data._replace(accepted=[*data.accepted, *intake.splits.review.accepted])
