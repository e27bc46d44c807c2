"""methods.md: a paragraph for a paper, the checksums of what went in, and what to cite."""

import re
from importlib.resources import files
from pathlib import Path

import numpy as np

from mpi_train import __version__
from mpi_train.config.resolved import Settings
from mpi_train.data.summary import symbols
from mpi_train.model.files import model_digest
from mpi_train.model.pretrained import RELEASE_SHA256
from mpi_train.optim.schedule import STEP_DECAY, epochs_before_decay
from mpi_train.report.figures import SET_NAMES
from mpi_train.run_folder.folder import BEST_MODEL, MODEL_LABELLED, RunFolder
from mpi_train.step.progress import Progress
from mpi_train.training.setup import Setup
from mpi_train.training.verdict import Evidence

OPTIMIZERS = {
    "soap": "the SOAP optimizer (Shampoo with Adam in its eigenbasis, not the descriptor) [@soap]",
    "muon": "the Muon optimizer [@muon]",
    "adamw": "the AdamW optimizer [@adamw]",
    "adam": "the Adam optimizer [@adam]",
    "snes": "the separable natural evolution strategy [@snes]",
}
LABELS = {"e": ("meV/atom", 1e3), "f": ("meV/Å", 1e3), "s": ("GPa", 1)}
QUANTITIES = {"e": "energies", "f": "force components", "s": "stress components"}


def methods_text(setup: Setup, evidence: Evidence, folder: RunFolder) -> str:
    """Markdown, with citations as Pandoc writes them."""
    parts = _model_and_data, _loss, _updates, _outcome
    paragraph = " ".join(filter(None, (part(setup, evidence) for part in parts)))
    library = files("mpi_train.training").joinpath("references.bib").read_text("utf-8")
    entries = {re.split("[{,]", own)[1]: own for own in library.strip().split("\n\n")}
    cited = (entries[key] for key in dict.fromkeys(re.findall(r"\[@(\w+)\]", paragraph)))
    return "\n\n".join(
        [
            "# Methods",
            paragraph,
            "Add how the labels were computed: the DFT code, its functional and its settings.",
            "## SHA-256 checksums",
            _indented(_checksums(setup, folder)),
            "## References",
            _indented("\n\n".join(cited).splitlines()) + "\n",
        ]
    )


def _model_and_data(setup: Setup, evidence: Evidence) -> str:
    model, splits, progress = setup.state.model, setup.splits, evidence.progress
    shape, starts = model.shape, model.record.started_from
    text = (
        f"The potential ({model.description}, cutoffs of {shape.cutoff:g} Å for pairs and "
        f"{shape.threebody_cutoff:g} Å for angles){_cite(model.citations)} was "
    )
    text += "trained from random weights" if setup.config.from_scratch else "fine-tuned"
    if starts and not setup.config.from_scratch:
        names = [f"`{' '.join(name.replace('`', ' ').split())}`" for name, _ in starts]
        text += f" from {names[-1]}" + f", itself derived from {names[0]}" * (len(starts) > 1)
        text += _cite(("mattersim",) * (starts[0][1] in RELEASE_SHA256))
    release = setup.settings.release
    release += f" (last run with {__version__})" * (release != __version__)
    is_student = any(Path(own).name == MODEL_LABELLED for own in setup.config.train_data_path)
    text += (
        f" with mpi_train {release}, on {len(splits.train.rows):,} "
        f"{'model-labelled ' * is_student}structures of {symbols(splits.train.elements())}."
    )
    if splits.valid is not None:
        text += f" Another {len(splits.valid.rows):,} were held out for validation"
        until = progress.held_out_until
        text += f" until epoch {until}, and then trained on too." if until else "."
    if setup.settings.population_mode:
        text += f" It is the best of {setup.settings.population} models that were trained together."
    return text


def _loss(setup: Setup, evidence: Evidence) -> str:
    settings, train = setup.settings, setup.splits.train
    (energy, forces, stress), growth = settings.loss_ratios, settings.energy_loss_growth
    rising = f" rising to {growth:g}" * (growth != 1)
    delta = settings.energy_huber_delta
    own_delta = f", δ = {delta:g}" * (delta != settings.huber_delta)
    terms = {
        "energy": energy and f"energy per atom (eV, weight 1{rising}{own_delta})",
        "forces": forces and f"forces (eV/Å, weight {forces:g})",
        "stress": stress and f"stress (GPa, weight {stress:g})",
    }
    used = [str(term) for label, term in terms.items() if term and len(train.having(label))]
    text = f"The loss was the Huber loss (δ = {settings.huber_delta:g}) of {_listed(used)}."
    if (train.dataset.weights[train.rows] != 1).any():
        text += " Some structures had weights of their own."
    return text


def _updates(setup: Setup, evidence: Evidence) -> str:
    settings, progress = setup.settings, evidence.progress
    rate = f"a peak learning rate of {settings.lr * progress.lr_factor:.2g}"
    text = (
        f"It was minimized by {OPTIMIZERS[settings.optimizer]} for {progress.epoch:,} epochs, with "
        f"batches of {settings.batch_size:,} structures and {rate}. {_schedule(settings, progress)}"
    )
    if settings.freeze_blocks:
        text += f" The embeddings and the first {settings.freeze_blocks} of the blocks were frozen."
    if setup.origin.whitening:
        others = " and of generated crystals across the periodic table, to limit forgetting"
        others = others * settings.keep_general + ", and of replay data" * bool(setup.splits.replay)
        text += (
            " Steps were preconditioned with the starting model's Kronecker-factored Fisher matrix "
            f"[@kfac] of the training structures{others}."
        )
    if pulled := sum(epoch <= progress.epoch for epoch in progress.pulled_epochs(settings)):
        text += (
            f" In {pulled} of the epochs, the weights were pulled towards the start, since the "
            "forces on other generated crystals had changed by more than "
            f"{1e3 * settings.drift_target:.0f} meV/Å."
        )
    return text


def _schedule(settings: Settings, progress: Progress) -> str:
    if settings.scheduler == "step":
        return f"That was multiplied by {STEP_DECAY} every {settings.step_size} epochs."
    if settings.scheduler == "plateau":
        return f"That was halved after every {settings.step_size} epochs without a gain."
    planned, steady = progress.planned_epochs, settings.steady_steps
    start = epochs_before_decay(planned)
    first = f"epoch {start + 1}" if steady else "then"
    text = f"The rate had a warm-up, and from {first} on a {settings.scheduler} decay to zero at "
    text += f"epoch {planned}."
    if 0 < steady < min(start, progress.epoch) * settings.steps_per_epoch:
        text += f" After step {steady:,}, it also fell with the square root of the step count."
    if progress.raised_at_step:
        text += (
            f" It warmed up anew at step {progress.raised_at_step:,}, where the run was extended."
        )
    return text + " Training was stopped early." * (progress.epoch < planned)


def _outcome(setup: Setup, evidence: Evidence) -> str:
    name, decay = evidence.judged_set, setup.settings.ema_decay
    statistics, epoch = evidence.after.get(name, {}), evidence.progress.best_epoch
    text = "No epoch improved on the starting weights, which were kept."
    if epoch:
        average = f"moving average of the weights (decay {decay:g})" if decay else "state"
        text = f"The model is the {average} after epoch {epoch}."
    errors = statistics.get("errors", {})
    listed = [
        f"{_figure(factor * errors[f'mae_{letter}'])} "
        f"({_figure(factor * errors[f'rmse_{letter}'])}) {unit} "
        f"for {QUANTITIES[letter]}"
        for letter, (unit, factor) in LABELS.items()
        if f"mae_{letter}" in errors
    ]
    if not listed:
        return text
    is_earlier = name == "valid" and evidence.progress.held_out_until
    subject = f"the model of {statistics['model']} had" if is_earlier else "it has"
    return (
        f"{text} On the {statistics['frames']:,} {SET_NAMES[name]} structures, "
        f"{subject} mean absolute (root-mean-square) errors of {_listed(listed)}."
    )


def _checksums(setup: Setup, folder: RunFolder) -> list[str]:
    """As sha256sum prints them."""
    starts = () if setup.config.from_scratch else setup.state.model.record.started_from
    lines = [f"{digest}  {name}" for name, digest in starts]
    lines += [f"{digest}  {path}" for path, digest in setup.splits.checksums.items()]
    return [*lines, f"{model_digest(folder.path / BEST_MODEL)}  {BEST_MODEL}"]


def _figure(value: float) -> str:
    return np.format_float_positional(value, 3, fractional=False, trim="-")


def _cite(keys: tuple[str, ...]) -> str:
    return "".join(f" [@{key}]" for key in keys)


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _indented(lines: list[str]) -> str:
    """A block of code, in which a file's name cannot turn into markup."""
    return "\n".join(f"    {line}".rstrip() for text in lines for line in text.splitlines() or [""])
