"""The epochs that several hosts need for one host's error. One process takes their batch."""

from types import SimpleNamespace
from typing import Any, cast

from mpi_train.config.reading import ReadOptions
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.data.readers import ReadNotes, find_sources, read_frames
from mpi_train.devices.device import Device
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.startup.recipe.batch_advice import advised_batch_size
from tools.accuracy.runs import Rows, Workshop

RUNS = ((1, 10), (4, 13), (8, 20), (8, 24))  # hosts and epochs


def hosts(shop: Workshop) -> Rows:
    sets = {
        "acac": (shop.part("acac", 0, 450), shop.part("acac", 450, 500)),
        "silicon": (shop.file("silicon"), shop.file("silicon_test")),
    }
    general = shop.part("mptrj", 0, 100)
    for name, (train, valid) in sets.items():
        frames = read_frames(find_sources([str(train)]), ReadOptions(), ReadNotes())
        data = Subset.whole(dataset_from_frames(list(frames), ModelShape.cutoff))
        for count, epochs in RUNS:
            group = SimpleNamespace(size=count, all_gather=lambda own, count=count: [own] * count)
            batch = advised_batch_size(cast(Any, group), Device(), data, TrainConfig(epochs=epochs))
            flags = "--valid_data_path", valid, "--batch_size", batch
            run = shop.train(f"hosts/{name}_{count}_{epochs}", train, epochs, *flags)
            last = run.history[-1]
            errors = f"{1e3 * last['valid_mae_f']:.1f} / {1e3 * last['valid_mae_e']:.2f}"
            yield (
                f"{name}, {count} hosts, batch {batch}, {epochs} epochs",
                f"{errors}; MPtrj {shop.errors(run, general)['forces'][0]:.0f}",
            )
