"""A run's model, data and optimizer, put on this rank's device."""

import copy
from pathlib import Path

from mpi_train.config.resolved import resolve
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.inference.distributed import broadcast_model
from mpi_train.inference.evaluator import Evaluator, evaluator_on, log_kernels
from mpi_train.model.files import model_from, read_model
from mpi_train.model.potential import Potential
from mpi_train.parallel.world import World
from mpi_train.run_folder.checkpoints import Checkpoint
from mpi_train.session import Session
from mpi_train.startup.device_checks import require_working_device
from mpi_train.startup.recipe.precision_trial import precision_after_trial
from mpi_train.startup.sample import typical_batch
from mpi_train.startup.splits import Splits
from mpi_train.step.build import StepOptions, build_step
from mpi_train.step.state import TrainingState
from mpi_train.step.synchronous import Stepper
from mpi_train.step.timer import StepTimer
from mpi_train.training.baseline import Baseline
from mpi_train.training.epochs import Epochs


class Setup:
    """What a single run and a population both train with. All methods are collective."""

    def __init__(
        self,
        session: Session,
        config: TrainConfig,
        origin: Checkpoint,
        splits: Splits,
        options: StepOptions,
    ) -> None:
        """The state is that before the run's first step."""
        self.session, self.config, self.splits = session, config, splits
        self.origin, self.options = origin._replace(state=None), options
        self.recipe = origin.identity.recipe
        self.settings = resolve(config, self.recipe, len(splits.train.rows))
        self.device = session.device_for(config)
        traces = Path(config.profiler_output_dir).expanduser() if config.enable_profiling else None
        self.timer = StepTimer(self.device, traces)
        log_kernels(session.world, session.world.each(self._put_on_device))
        self.baseline = Baseline(session, self.state, self.evaluator, splits, config.from_scratch)

    def starting_model(self) -> Potential:
        """A new copy, on the CPU in float64. Any rank may ask alone."""
        return model_from(self.origin.start, "the checkpoint")

    def shared_model(self, path: Path) -> Potential:
        """The model in a file that only rank 0 needs to have."""
        return broadcast_model(self.session.world, lambda: read_model(path))

    def evaluator_of(self, model: Potential) -> Evaluator:
        """For a copy of a model other than the one in training."""
        return self.session.world.each(
            lambda: evaluator_on(self.device, copy.deepcopy(model), self.config)
        )

    def _put_on_device(self) -> str:
        """Returns the name of the training steps' backend."""
        config, device, train = self.config, self.device, self.splits.train
        model = self.starting_model()
        self.evaluator = evaluator_on(device, model, config)
        precision = precision_after_trial(self.options.precision, self.evaluator, train, config)
        self.options = self.options._replace(precision=precision)
        require_working_device(model, device, precision, config.backend, self.settings.optimizer)
        self.state = TrainingState(model, self.settings, train, self.origin.whitening)
        return model.predictor(device, precision, config.backend).backend

    def epochs_on(self, ranks: World) -> Epochs:
        settings, train = self.settings, self.splits.train
        is_adapted = settings.sync_every > 1 or settings.exchange_dtype != "fp32"
        if ranks.host_count == 1 and is_adapted:
            logger.info("With all ranks on one host, the options for slow links gain nothing")
        steps = build_step(ranks, self.state, train, self.evaluator, self.timer, self.options)
        if isinstance(steps, Stepper) and ranks.is_root:
            size = settings.batch_size
            if not steps.planner.divide(typical_batch(train, size)).costs.all():
                logger.warning(f"A batch of {size} leaves some of the {ranks.size} ranks idle.")
        parts = self.evaluator, self.timer, self.baseline.replay_check, self.baseline.drift
        return Epochs(self.session, ranks, self.state, self.splits, steps, *parts)
