"""NEP as a `Potential`: the network, with its files and its first weights."""

import dataclasses
from typing import Any

import torch
from ase.data import chemical_symbols

from mpi_train.config.nep import LIMITS, MOST_DESCRIPTORS, faults_of_shape
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.devices.device import Device
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.errors import InputError
from mpi_train.model.nep import initial_weights
from mpi_train.model.nep.nep_txt import as_nep_txt, parse_nep_txt
from mpi_train.model.nep.network import Network, Weights
from mpi_train.model.nep.predictor import NepPredictor
from mpi_train.model.nep.shape import NepShape
from mpi_train.model.potential import Layers, given_shape
from mpi_train.model.record import TrainingRecord
from mpi_train.records import Floats, Integers
from mpi_train.tensors import Predictor

FORMAT = 1


class Nep(Network):
    cpu_pass_edges = 6000

    @property
    def citations(self) -> tuple[str, ...]:
        return ("nep", "nep4")

    @property
    def description(self) -> str:
        shape = self.shape
        zbl = f", ZBL to {shape.zbl:g} Å" * bool(shape.zbl)
        return f"NEP4 with {shape.units} neurons, {shape.descriptors} descriptors{zbl}"

    @classmethod
    def blank(cls, config: TrainConfig) -> "Nep":
        given = given_shape(config)
        cutoff = given.setdefault("cutoff", max(NepShape.cutoff, config.threebody_cutoff or 0))
        for name, fault in faults_of_shape(given):
            raise InputError(f"--{name} {fault}.")
        model = cls(NepShape(**{"threebody_cutoff": cutoff} | given))
        if model.shape.descriptors > MOST_DESCRIPTORS:
            raise InputError(
                f"n_max and l_max make {model.shape.descriptors} descriptors, but GPUMD reads at "
                f"most {MOST_DESCRIPTORS}. Lower them."
            )
        return model

    def with_new_weights(self, sample: Subset, seed: int) -> "Nep":
        """Its types are those of this one, and then the others of `sample`."""
        types = dict.fromkeys([*self.shape.types, *_symbols(sample)])
        has_neuron = len(types) > 1 and self.shape.units > 1
        shape = dataclasses.replace(self.shape, types=tuple(types), has_reference_neuron=has_neuron)
        model = Nep(shape)
        model.most_neighbours = self.most_neighbours
        initial_weights.draw_weights(model, sample, seed)
        return model

    def suited_to(self, train: Subset, sample: Subset, config: TrainConfig) -> "Nep":
        present, is_new = _symbols(train), config.load_model_path is None
        types = config.types or self.shape.types or present
        if missing := [symbol for symbol in present if symbol not in types]:
            source = "`type` in nep.in, or --types," if config.types else config.load_model_path
            raise InputError(
                f"The training data has {' '.join(missing)}, but {source} has only "
                f"{' '.join(types)}. A NEP needs all its elements from the start."
            )
        absent = [symbol for symbol in types if symbol not in present]
        if absent and config.model:  # which a mere review of labels leaves unset
            state = "stay untrained" if is_new else "no longer fit the others"
            logger.warning(
                f"The training data lacks {' '.join(absent)}, so their weights {state}. nep.txt "
                "leaves them out, and the .pth files refuse them."
            )
        if is_new:
            shape = dataclasses.replace(self.shape, types=types)
            model = Nep(initial_weights.with_default_cutoffs(shape, sample, given_shape(config)))
        else:
            self._require_room(types, str(config.load_model_path))
            model = self._with_types(types)
            if config.model:
                known = tuple(train.elements().tolist())
                model.record = dataclasses.replace(model.record, known_elements=known)
            if config.units == model.shape.trained_units:  # the same model, as the user counts it
                model.shape = dataclasses.replace(
                    model.shape, units=config.units, has_reference_neuron=False
                )
            if not model.is_whitened:
                initial_weights.whiten(model, sample)
        needed = initial_weights.neighbours_to_allow(model.shape, train, sample)
        model.most_neighbours = tuple(map(max, needed, self.most_neighbours))
        return model

    def as_text(self) -> bytes:
        """nep.txt. GPUMD would use any type in it, so it has only those that were trained."""
        known = {chemical_symbols[number] for number in self.record.known_elements or ()}
        return as_nep_txt(self._with_types(tuple(t for t in self.shape.types if t in known)))

    def _require_room(self, types: tuple[str, ...], name: str) -> None:
        if missing := [symbol for symbol in types if symbol not in self.shape.types]:
            raise InputError(f"--types or nep.in names {' '.join(missing)}, which {name} lacks.")
        is_full = self.shape.units >= LIMITS["units"][0][1] and not self.shape.has_reference_neuron
        if is_full and len(types) > 1:
            raise InputError(
                f"{name} has as many neurons as GPUMD reads, so none is left for the elements' "
                "reference energies. Train a new model instead."
            )

    def _with_types(self, types: tuple[str, ...]) -> "Nep":
        model = Nep(dataclasses.replace(self.shape, types=types))
        model.most_neighbours = self.most_neighbours
        places = torch.tensor([self.shape.types.index(symbol) for symbol in types])
        state = self.state_dict()
        weights = Weights(*(state[name] for name in Weights._fields)).of_types(places)
        model.load_state_dict(state | weights._asdict() | {"whitening": self.whitening[places]})
        numbers = model.types.tolist()
        model.reference_energies[numbers] = self.reference_energies[numbers]
        known = tuple(z for z in self.record.known_elements or () if z in numbers)
        model.record = dataclasses.replace(self.record, known_elements=known, types=tuple(numbers))
        return model

    @classmethod
    def from_text(cls, text: str, name: str) -> "Nep":
        """That of a nep.txt."""
        found = parse_nep_txt(text, name)
        model = cls(found.shape)
        model.load_state_dict(found.weights._asdict(), strict=False)
        model.scaler.copy_(torch.from_numpy(found.scaler))
        model.whitening[:, :-1, :-1] = model.scaler.diag()
        model.reference_energies[model.types.numpy()] = found.references
        model.most_neighbours = found.most_neighbours
        return model

    @classmethod
    def from_checkpoint(cls, checkpoint: Any, name: str) -> "Nep":
        try:
            if checkpoint["format"] > FORMAT:
                raise InputError(f"{name} is from a later version of mpi_train. Upgrade.")
            model = cls(NepShape(**checkpoint["model_args"]))
            model.load_state_dict(checkpoint["model"])
            model.reference_energies[:] = checkpoint["reference_energies"].numpy()
            model.most_neighbours = tuple(checkpoint["most_neighbours"])
            record = TrainingRecord.from_plain_values(checkpoint["record"])
        except (KeyError, TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise InputError(f"{name} holds no whole NEP: {error!r}.") from None
        model.record = dataclasses.replace(record, types=model.record.types)
        return model

    def as_checkpoint(self) -> dict[str, Any]:
        return {
            "model_name": "nep",
            "format": FORMAT,
            "model_args": dataclasses.asdict(self.shape),
            "model": {name: own.to("cpu", copy=True) for name, own in self.state_dict().items()},
            "reference_energies": torch.tensor(self.reference_energies),
            "most_neighbours": self.most_neighbours,
            "record": self.record.as_plain_values(),
        }

    def predictor(
        self, device: Device, precision: Precision = FULL_PRECISION, kernels: str = "auto"
    ) -> Predictor:
        if kernels in ("native", "triton"):
            raise InputError(f"A NEP has no {kernels} kernels. Leave that setting out.")
        # A card would wait for such sizes, and a graph that is captured cannot have them.
        has_fixed_sizes = device.is_accelerator or device.can_capture or device.wants_fixed_shapes
        return NepPredictor(self, is_on_host=not has_fixed_sizes)

    def layers(self, predictor: Predictor) -> Layers:
        assert isinstance(predictor, NepPredictor)
        return Layers(predictor.layer_run)

    def values_in_training(self) -> int:
        """As if all edges were near ones, and half of the slots spare."""
        shape = self.shape
        of_types = 4 * len(shape.types) * (max(shape.basis_size) + 1)
        return 2 * (of_types + 3 * (shape.l_max[0] + 1) ** 2 + 20 * (shape.n_max[1] + 1) + 100)

    def values_in_prediction(self, predictor: Predictor) -> int:
        return self.values_in_training()

    def fit_isolated_atoms(
        self, numbers: Integers, energies: Floats, held: list[Subset], tolerance: float
    ) -> None:
        """So few neurons have no freedom left for that. A NEP is trained on such atoms instead."""


def _symbols(frames: Subset) -> tuple[str, ...]:
    return tuple(chemical_symbols[number] for number in frames.elements())
