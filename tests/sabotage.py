"""The real program with something done to it: `python -m tests.sabotage ...`, and $SABOTAGE.

$SABOTAGE is JSON. "action" happens on "rank" while it computes the step numbered "step", from 0.
"hang_in" names a function, as "module:Class.method", that "rank" never returns from.
"fail_in" names one that raises MemoryError, and "warning" is logged at the start.
"ranks_per_host" makes ranks on this machine behave as if they were spread over several.
"""

import importlib
import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

from mpi_train.cli.main import run_program
from mpi_train.errors import StoppedEarly
from mpi_train.launcher import launched_as


def options(**plan):
    """For `tests.jobs.run`."""
    return {"module": "tests.sabotage", "environment": {"SABOTAGE": json.dumps(plan)}}


def act(action, stepper):
    if action == "raise":
        raise ZeroDivisionError("sabotage")
    if action == "nan":
        stepper.state.flat.gradient[0] = float("nan")
    elif action == "hang":
        time.sleep(200)
    elif action == "busy":
        end = time.monotonic() + 5
        while time.monotonic() < end:
            pass
    else:
        os.kill(os.getpid(), signal.Signals[action])


def sabotage_step(plan):
    from mpi_train.step.synchronous import Stepper

    step = Stepper.step

    def sabotaged(stepper, *arguments):
        is_timing = not stepper.state.settings.lr  # for the plan
        if stepper.state.steps_taken != plan["step"] or is_timing:
            return step(stepper, *arguments)
        device = stepper.local.micro_batches.device
        device.mark_step = lambda: (vars(device).pop("mark_step"), act(plan["action"], stepper))
        return step(stepper, *arguments)

    Stepper.step = sabotaged


def replace(target, work):
    module, _, path = target.partition(":")
    owner, name = path.split(".")
    setattr(getattr(importlib.import_module(module), owner), name, lambda *_, **__: work())


def run_out_of_memory():
    raise MemoryError("sabotage")


def warn_at_the_start(text):
    from mpi_train.console import logger
    from mpi_train.session import Session

    device_for = Session.device_for
    Session.device_for = lambda *arguments: (logger.warning(text), device_for(*arguments))[1]


def slow_down(seconds):
    from mpi_train.step.synchronous import Stepper

    step = Stepper.step
    Stepper.step = lambda *arguments: (time.sleep(seconds), step(*arguments))[1]


def record_weights():
    """Each rank writes its weights as it leaves."""
    from mpi_train.training.job import Job

    run = Job.run

    def recorded(job, is_new):
        run(job, is_new)
        Path(f"weights.{job.world.rank}").write_bytes(
            job.setup.state.flat.weights.cpu().numpy().tobytes()
        )

    Job.run = recorded


def set_step_seconds(seconds):
    """What the plan is told, for all ranks or by rank. The steps are still timed."""
    from mpi_train.startup.recipe import host_timing

    own = seconds if isinstance(seconds, float) else seconds[launched_as()[0]]
    measure = host_timing._costs_of
    host_timing._costs_of = lambda *given: type(measure(*given))(own / 2, 0.0, own / 2)


def spoil_spare_host(number):
    """It gets a signal, and cannot write its mirror."""
    from mpi_train.errors import RunError
    from mpi_train.run_folder.mirror import Mirror
    from mpi_train.training.spare_hosts import SpareHosts

    wait = SpareHosts.wait
    Mirror._write = mock.Mock(side_effect=RunError("sabotage"))
    SpareHosts.wait = lambda spare: (os.kill(os.getpid(), number), wait(spare))


def record_batches():
    """Each rank writes those of its local steps."""
    from mpi_train.step.synchronous import Stepper

    step, batches = Stepper.step, []

    def recorded(stepper, plan, requests):
        if stepper.state.settings.sync_every > 1:
            batches.append(plan.division.batch.tolist())
            Path(f"batches.{launched_as()[0]}").write_text(json.dumps(batches))
        return step(stepper, plan, requests)

    Stepper.step = recorded


def save_and_stop(job, *_):
    """In place of Job._announce_progress, which comes between the restoring and the first step."""
    job.writer.save()
    raise StoppedEarly("Stopped by the test.")


def record_splitting(fail_in_round):
    """Each rank notes its passes' partners. One round of messages may go wrong."""
    from mpi_train.parallel.partners import Partners

    swap, rounds = Partners.swap, itertools.count()

    def recorded(partners, messages):
        is_due = next(rounds) == fail_in_round[0]
        if is_due and fail_in_round[1] == "nan":
            messages = {
                rank: [float("nan") * part for part in own] for rank, own in messages.items()
            }
        elif is_due:
            raise {"memory": MemoryError, "raise": ZeroDivisionError}[fail_in_round[1]]("sabotage")
        if messages:
            with Path(f"partners.{launched_as()[0]}").open("a") as file:
                print(*messages, file=file)
        return swap(partners, messages)

    Partners.swap = recorded


def round_differently():
    from mpi_train.optim.optimizer import Optimizer

    apply = Optimizer.apply

    def perturbed(optimizer, *arguments):
        apply(optimizer, *arguments)
        if optimizer.updates == 2:
            optimizer.flat.weights.mul_(1.01)

    Optimizer.apply = perturbed


def round_steps_differently():
    """As another kind of device would, in every update."""
    from mpi_train.optim.soap import Soap

    step = Soap.step
    Soap.step = lambda soap: step(soap).mul_(1.001)


def sabotage(plan):
    from mpi_train.cli import exit_status
    from mpi_train.parallel.world import World

    is_victim = launched_as()[0] == plan.get("rank")
    if "ranks_per_host" in plan:
        World._ranks_of_this_host = lambda w: w.comm.Split(w.rank // plan["ranks_per_host"])
    if "bytes_per_second" in plan:
        from mpi_train.parallel import link

        link._measure = lambda _: link.Link(0.0, plan["bytes_per_second"])
    if "step_seconds" in plan:
        set_step_seconds(plan["step_seconds"])
    if "spoil_spare_host" in plan:
        spoil_spare_host(signal.Signals[plan["spoil_spare_host"]])
    if plan.get("record_batches"):
        record_batches()
    if "latency" in plan:
        from mpi_train.step import splitting

        measure = splitting.shortest_meeting
        splitting.shortest_meeting = lambda group: measure(group) + plan["latency"]
    if plan.get("stop_when_restored"):
        from mpi_train.training.job import Job

        Job._announce_progress = save_and_stop
    if plan.get("record_splitting"):
        record_splitting(plan["fail_in_round"] if is_victim else (None, None))
    if plan.get("record_weights"):
        record_weights()
    if is_victim and plan.get("round_differently"):
        round_differently()
    if is_victim and plan.get("round_steps_differently"):
        round_steps_differently()
    if is_victim and "step" in plan:
        sabotage_step(plan)
    if is_victim and "hang_in" in plan:
        replace(plan["hang_in"], lambda: time.sleep(200))
    if is_victim and "fail_in" in plan:
        replace(plan["fail_in"], run_out_of_memory)
    if is_victim and "warning" in plan:
        warn_at_the_start(plan["warning"])
    if seconds := plan.get("seconds_a_step", {}).get(str(launched_as()[0])):
        slow_down(seconds)
    if is_victim and "early_signal" in plan:
        join = exit_status.join_world
        exit_status.join_world = lambda command: (
            os.kill(os.getpid(), signal.Signals[plan["early_signal"]]),
            join(command),
        )[1]
    if "in_bf16" in plan:  # hosts whose processors differ
        from mpi_train.devices.device import Device

        Device.multiplies_natively = lambda *_: launched_as()[0] in plan["in_bf16"]
        tolerance = importlib.import_module("mpi_train.startup.recipe.precision_trial")
        tolerance.TOLERANCE = tolerance.Deviation(1, 1)
    if is_victim and "version" in plan:
        sys.modules["mpi_train"].__version__ = plan["version"]
    if "recording_card" in plan:  # with faults, by rank
        from tests.devices.recording import recording_card

        return recording_card(plan["recording_card"].get(str(launched_as()[0])))
    if plan.get("stand_in"):
        from tests.devices.stand_in import stand_in_device

        return stand_in_device()
    return None


if __name__ == "__main__":
    plan = json.loads(os.environ["SABOTAGE"])
    if launched_as()[0] == plan.get("rank"):
        os.environ.update(plan.get("environment", {}))
        os.chdir(plan.get("folder", "."))
    if (context := sabotage(plan)) is not None:
        context.__enter__()
    sys.exit(run_program())
