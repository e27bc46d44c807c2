"""The update rules and schedules, against torch's own and against what defines them."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from mpi_train.model.potential import Role
from mpi_train.optim import soap
from mpi_train.optim.flat import FlatParameters, relative_rates
from mpi_train.optim.optimizer import Optimizer, OuterOptimizer
from mpi_train.optim.schedule import Schedule, count_plateaus
from mpi_train.optim.soap import SoapSettings
from mpi_train.optim.whitening import Whitening, unit_whitening
from mpi_train.startup.device_checks import LooseParameters

SHAPES = {"wide_weight": (2, 4, 6), "bias": (5,), "radial_weight": (6, 3), "other_weight": (4, 6)}


class Layers(LooseParameters):
    def roles(self):
        return super().roles() | {"radial_weight": Role(is_matrix=True, reads_basis=True)}


def small_layers():
    torch.manual_seed(0)
    layers = {name: 0.1 * torch.randn(shape, dtype=torch.float64) for name, shape in SHAPES.items()}
    return Layers(layers)


def random_gradients(steps):
    torch.manual_seed(1)
    return [
        {name: torch.randn(shape, dtype=torch.float64) for name, shape in SHAPES.items()}
        for _ in range(steps)
    ]


def change_after(gradients, rule, layers=None, worker=None, **options):
    layers = layers or small_layers()
    before, flat = copy.deepcopy(layers), FlatParameters(layers)
    optimizer = Optimizer(flat, max_gradient_norm=0, ema_decay=0, rule=rule, **options)
    for gradient in gradients:
        flat.gradient.copy_(flat.joined(gradient))
        optimizer.update(lr=0.01)
        if worker:
            optimizer.rule.search_ahead(worker)
            optimizer.tensors()  # as for a checkpoint, which must not end the search
    return {name: (layers[name] - before[name]).detach() for name in SHAPES}


def torchs_change(gradients, name, make_optimizer, index=...):
    start = small_layers()[name].detach()[index]
    parameter = nn.Parameter(start.clone())
    optimizer = make_optimizer([parameter])
    for gradient in gradients:
        parameter.grad = gradient[name][index].clone()
        optimizer.step()
    return parameter.detach() - start


def test_the_outer_optimizer_is_torchs_nesterov_on_the_steps_change():
    changes = torch.randn(5, 7, dtype=torch.float64)
    weights = torch.ones(7, dtype=torch.float64)
    expected = nn.Parameter(weights.clone())
    outer = OuterOptimizer(weights, for_hosts=False, for_one_sequence=True)
    oracle = torch.optim.SGD([expected], lr=0.35, momentum=0.75, nesterov=True)
    for change in changes:
        weights -= change
        outer.outer_step(lr=0.35, momentum=0.75)
        expected.grad = change.clone()
        oracle.step()
        torch.testing.assert_close(weights, expected.detach())


@pytest.mark.parametrize(("name", "decay"), [("wide_weight", 0.5), ("bias", 0.0)])
def test_adamw_is_torchs_and_spares_what_is_no_matrix(name, decay):
    gradients = random_gradients(7)
    expected = torchs_change(
        gradients, name, lambda own: torch.optim.AdamW(own, 0.01, eps=1e-7, weight_decay=decay)
    )
    torch.testing.assert_close(change_after(gradients, "adamw", weight_decay=0.5)[name], expected)


@pytest.mark.parametrize(("name", "index"), [("wide_weight", 1), ("radial_weight", ...)])
def test_muon_is_torchs_to_the_rounding_of_its_bf16(name, index):
    def muon(own):
        return torch.optim.Muon(own, 0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw")

    gradients = random_gradients(7)
    expected = torchs_change(gradients, name, muon, index)
    found = change_after(gradients, "muon")[name][index]
    assert (found - expected).norm() < 0.03 * expected.norm()


def papers_soap(gradients):
    """Algorithm 3 of arXiv:2409.11321, with the departures in docs/dev/optimization.md.

    The momentum is kept in the weights' own coordinates.
    """
    first, change = 0.9, 0
    rows, columns = gradients[0].shape
    mean = square = np.zeros((rows, columns))
    covariances, axes = [np.zeros((rows, rows)), np.zeros((columns, columns))], None
    for step, gradient in enumerate(gradients, 1):
        decay = 1 - 1 / np.clip(step / 10, 8, 100)
        searched = list(covariances) if step > 16 else covariances
        for side, part in enumerate((gradient, gradient.T)):
            if step <= 16:
                covariances[side] = decay * covariances[side] + part @ part.T
            elif step % 4 == 0:
                covariances[side] = decay**4 * covariances[side] + part @ part.T
        if step in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48) or step % 32 == 0:
            old, axes = axes, [np.linalg.eigh(covariance)[1] for covariance in searched]
            if old:
                square = (axes[0].T @ old[0]) ** 2 @ square @ (old[1].T @ axes[1]) ** 2
        left, right = axes
        mean = first * mean + (1 - first) * gradient
        second = min(decay, 1 - 1 / step)
        square = second * square + (1 - second) * (left.T @ gradient @ right) ** 2
        spread = np.sqrt(square)
        spread += spread.mean() / 1000
        ahead = (first * mean + (1 - first) * gradient) / (1 - first ** (step + 1))
        change -= 0.01 * left @ (left.T @ ahead @ right / spread) @ right.T
    return change


def test_soap_follows_the_paper(monkeypatch):
    monkeypatch.setattr(soap, "TIE_BREAK", 0.0)
    gradients = random_gradients(130)
    found = change_after(gradients, "soap")
    for name, index in (("wide_weight", 1), ("other_weight", ...)):
        expected = papers_soap([gradient[name][index].numpy() for gradient in gradients])
        # At first there are fewer rows than axes, and the spare axes are arbitrary.
        assert np.linalg.norm(found[name][index].numpy() - expected) < 0.02 * np.linalg.norm(
            expected
        )


def test_whitened_soap_is_soap_between_two_whitenings():
    """It folds them into its axes. Here they are applied outside, with clipping in between."""
    gradients = random_gradients(40)
    folded, apart = FlatParameters(small_layers()), FlatParameters(small_layers())
    unit, maps = unit_whitening(folded), unit_whitening(folded)
    for side in ("left", "right"):
        roots = {name: torch.randn(part.shape).double() for name, part in unit[side].items()}
        maps[side] = {name: root @ root.mT / 4 + unit[side][name] for name, root in roots.items()}
    maps["scale"]["bias"] = torch.tensor(3.0)
    optimizer = Optimizer(folded, 25.0, 0, "soap", whitening=maps)
    plain, outside = Optimizer(apart, 0, 0, "soap", whitening=unit), Whitening(apart, maps)
    start = folded.weights.clone()
    for gradient in gradients:
        for flat in (folded, apart):
            flat.gradient.copy_(flat.joined(gradient))
        optimizer.update(lr=0.01)
        apart.gradient.mul_(min(1, 25 / outside.apply().norm()))
        plain.update(lr=0.01)
    apart.gradient.copy_(apart.weights - start)
    torch.testing.assert_close(folded.weights - start, outside.apply())


@pytest.mark.parametrize("settings", [SoapSettings(), SoapSettings(0.9, 0.1, 1, 8)])
def test_a_search_beside_the_steps_finds_the_same_axes(settings, monkeypatch):
    search, threads = soap._eigenvectors, []
    monkeypatch.setattr(
        soap, "_eigenvectors", lambda own: (threads.append(threading.get_ident()), search(own))[1]
    )
    gradients = random_gradients(70)
    expected = change_after(gradients, "soap", soap=settings)
    searches = len(threads)
    monkeypatch.setattr(soap, "MATRICES_A_TASK", 1)
    with ThreadPoolExecutor(3) as worker:
        found = change_after(gradients, "soap", soap=settings, worker=worker)
    assert all(torch.equal(found[name], expected[name]) for name in SHAPES)
    assert len(threads) > 2 * searches
    assert threads[-1] != threads[0] == threads[searches]


@pytest.mark.parametrize("intervals", [(4, 32), (2, 16), (1, 8)])
def test_every_later_search_begins_four_updates_ahead(intervals):
    flat = FlatParameters(small_layers())
    optimizer = Optimizer(flat, 0, 0, "soap", soap=SoapSettings(0.9, 0.1, *intervals))
    rule, under_way = optimizer.rule, set()
    with ThreadPoolExecutor(1) as workers:
        for update, gradient in enumerate(random_gradients(70), 1):
            flat.gradient.copy_(flat.joined(gradient))
            optimizer.update(lr=0.01)
            rule.search_ahead(workers)
            under_way |= {update} if rule.parts[0][1].search else set()
    assert all(update - 4 in under_way for update in range(17, 71) if rule.searches(update))


def test_a_search_is_dropped_when_the_state_is_replaced():
    ends = []
    with ThreadPoolExecutor(1) as worker:
        for searches_ahead in (False, True):
            flat = FlatParameters(small_layers())
            optimizer = Optimizer(flat, 0, 0, "soap")
            for step, gradient in enumerate(random_gradients(24), 1):
                flat.gradient.copy_(flat.joined(gradient))
                optimizer.update(lr=0.01)
                if searches_ahead:
                    optimizer.rule.search_ahead(worker)
                for part in optimizer.tensors()["left_covariance"].values() if step == 21 else ():
                    part.copy_(part.flip(1, 2))
                    optimizer.rule.refresh()
            ends.append(flat.weights)
    assert torch.equal(*ends)


def test_the_pull_takes_the_weights_back_towards_the_start():
    flat = FlatParameters(small_layers())
    start = flat.weights.clone()
    optimizer = Optimizer(flat, 0, 0, "soap", soap=SoapSettings(pull=5.0))
    flat.weights.add_(1.0)
    for _ in range(3):
        flat.gradient.zero_()
        optimizer.update(lr=0.02)
    torch.testing.assert_close(flat.weights, start + 0.9**3)


def test_soap_leaves_alone_the_inputs_that_no_gradient_has():
    """Such as the embeddings of elements that a fine-tuning set lacks."""
    gradients = random_gradients(20)
    unseen = nn.functional.normalize(torch.randn(6, dtype=torch.float64), dim=0)
    for gradient in gradients:
        gradient["other_weight"] -= torch.outer(gradient["other_weight"] @ unseen, unseen)
    single = [{name: part.float() for name, part in gradient.items()} for gradient in gradients]
    change = change_after(single, "soap", small_layers().float())["other_weight"]
    assert (change @ unseen.float()).norm() < 0.01 * change.norm()


@pytest.mark.parametrize("rule", ["muon", "soap"])
def test_a_layer_that_starts_large_moves_as_much_further(rule):
    changes = []
    for size in (10, 30):
        layers = small_layers()
        layers["radial_weight"].data *= size
        rates = relative_rates(FlatParameters(layers))
        changes.append(change_after(random_gradients(3), rule, layers, rates=rates))
    torch.testing.assert_close(changes[1]["radial_weight"], 3 * changes[0]["radial_weight"])
    torch.testing.assert_close(changes[1]["other_weight"], changes[0]["other_weight"])


def test_plateaus_are_counted_as_torch_does():
    scores = np.random.RandomState(0).uniform(size=60) + np.linspace(1, 0, 60)
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1.0)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=2, threshold=0, eps=0
    )
    for epoch, score in enumerate(scores, 1):
        theirs.step(score)
        ours = Schedule("plateau", 100, 60, 3, 0.0, 0, plateaus=count_plateaus(scores[:epoch], 3))
        assert ours.factor(100 * epoch) == optimizer.param_groups[0]["lr"]
    assert ours.plateaus > 3


def test_soap_survives_a_failure_of_the_eigensolver(monkeypatch):
    eigh, gradients = torch.linalg.eigh, random_gradients(8)
    expected = change_after(gradients, "soap", small_layers().float())

    def fragile(matrices):
        if matrices.dtype == torch.float32:
            raise torch.linalg.LinAlgError("The algorithm failed to converge")
        return eigh(matrices)

    monkeypatch.setattr(torch.linalg, "eigh", fragile)
    found = change_after(gradients, "soap", small_layers().float())["other_weight"]
    assert (found - expected["other_weight"]).norm() < 0.1 * found.norm()


def test_soap_gives_the_same_bits_on_any_number_of_threads(monkeypatch):
    """But for MKL's products, which follow the threads on Intel's AVX2. Checksums catch that."""

    def on_one_thread(product):
        def call(*given, **named):
            torch.set_num_threads(1)
            result = product(*given, **named)
            torch.set_num_threads(threads)
            return result

        return call

    monkeypatch.setattr(torch, "bmm", on_one_thread(torch.bmm))
    monkeypatch.setattr(torch.Tensor, "baddbmm_", on_one_thread(torch.Tensor.baddbmm_))
    weights = []
    for threads in (2, 1):
        torch.set_num_threads(threads)
        shapes = {"square_weight": (4, 128, 128), "thin_weight": (128, 4)}
        flat = FlatParameters(LooseParameters({n: torch.zeros(s) for n, s in shapes.items()}))
        optimizer, generator = Optimizer(flat, 0, 0, "soap"), torch.Generator().manual_seed(0)
        for _ in range(5):
            flat.gradient.normal_(generator=generator)
            optimizer.update(lr=0.01)
        assert torch.get_num_threads() == threads
        weights.append(flat.weights)
    assert torch.equal(*weights)
