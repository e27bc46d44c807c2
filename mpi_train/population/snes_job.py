"""A job whose steps are the generations of SNES."""

from loguru import logger

from mpi_train.model.m3gnet import M3GNet
from mpi_train.parallel.world import World
from mpi_train.step.snes.generations import Generations
from mpi_train.step.snes.state import SnesState
from mpi_train.training.job import Job
from mpi_train.training.loop import Steps


class SnesJob(Job):
    state: SnesState

    def _new_state(self, model: M3GNet) -> SnesState:
        return SnesState(model, self.config, self.splits.train)

    def _trained_count(self) -> int:
        return self.state.rule.dimension

    def _steps(self, ranks: World) -> Steps:
        train = self.splits.train
        steps = Generations(ranks, self.state, train, self.evaluator, self.timer, self.stop)
        kept = sum(ranks.all_gather(len(steps.objective.kept_rows)))
        logger.info(
            f"SNES has {self.config.population} individuals, and keeps the features of {kept:,} "
            f"of the {len(train.rows):,} frames"
        )
        return steps
