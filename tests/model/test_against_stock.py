import numpy as np
import pytest
import torch
from ase.build import bulk, molecule

from mpi_train import Calculator
from mpi_train.files import torch_bytes
from mpi_train.loss import Loss
from mpi_train.model.autograd import PlainPredictor
from mpi_train.model.files import read_model
from mpi_train.model.m3gnet.basis import basis_constants
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.model.m3gnet.stock_checkpoint import to_stock
from mpi_train.records import GPA_PER_EV_A3
from tests.structures import (
    amplified_model,
    assorted,
    batch_of,
    labelled_frames,
    predict,
    rattled,
    relative_error,
    skewed_crystal,
)

SHAPES = {
    "1M": {"units": 128, "num_blocks": 3},
    "5M": {"units": 256, "num_blocks": 4},
    "3x2": {
        "units": 24,
        "num_blocks": 2,
        "max_n": 3,
        "max_l": 2,
        "cutoff": 4.5,
        "threebody_cutoff": 3.6,
        "max_z": 40,
    },
    "2x4": {"units": 8, "num_blocks": 1, "max_n": 2, "max_l": 4, "threebody_cutoff": 5.0},
}
PARAMETER_COUNTS = {"1M": 890_034, "5M": 4_548_930}


@pytest.mark.parametrize("name", SHAPES)
def test_predictions_loss_and_gradients_match(stock, tmp_path, name):
    path = tmp_path / "stock.pth"
    stock.write_amplified_checkpoint(path, **SHAPES[name])
    structures = [skewed_crystal(), rattled(bulk("SiC", "zincblende", a=4.4)), bulk("Al")]
    frames = labelled_frames(structures)

    theirs = stock.load(path)
    theirs.model.train()
    (graph_batch,) = stock.loader(theirs, structures, frames, batch_size=3)
    expected = theirs.forward(stock.batch_to_dict(graph_batch, device="cpu"))
    huber = torch.nn.HuberLoss(delta=0.01)
    expected_loss = theirs.loss_calc(graph_batch, expected, huber, True, True, True)[0]
    expected_loss.backward()

    model = read_model(path).float()
    atoms = sum(map(len, structures))
    batch = batch_of(model, frames, Loss().coefficient(np.array([3, 3 * atoms, 27])))
    prediction = PlainPredictor(model)(batch.graphs, train=True)
    loss, _ = Loss()(prediction, batch.targets)
    loss.backward()

    references = [model.reference_energies[atoms.numbers].sum() for atoms in structures]
    energy, forces, stress = (values.detach().numpy() for values in prediction)
    assert np.abs(forces).max() > 0.05, "too small for the comparison to mean anything"
    assert relative_error(energy, expected["total_energy"].detach().numpy() - references) < 1e-4
    assert relative_error(forces, expected["forces"].detach()) < 1e-4
    assert relative_error(stress * GPA_PER_EV_A3, expected["stresses"].detach()) < 1e-4
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-4)

    gradients = {key: p.grad if p.requires_grad else p for key, p in model.named_parameters()}
    gradients = to_stock(gradients, model.shape.num_blocks)
    for key, parameter in theirs.model.named_parameters():
        assert relative_error(gradients[key], parameter.grad) < 1e-4, key
    if name in PARAMETER_COUNTS:
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        assert trained == PARAMETER_COUNTS[name]


@pytest.mark.filterwarnings("ignore:No PBC detected")
def test_stock_calculator_predicts_what_we_do_from_our_file(stock, tmp_path):
    model = amplified_model()
    path = tmp_path / "ours.pth"
    path.write_bytes(torch_bytes(model.as_checkpoint()))
    for atoms in assorted():
        energy, forces, _ = predict(model, atoms)
        energy += model.reference_energies[atoms.numbers].sum()
        theirs = stock.calculate(path, atoms)
        assert theirs.get_potential_energy() == pytest.approx(energy[0], rel=1e-5)
        np.testing.assert_allclose(theirs.get_forces(), forces, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:No PBC detected")
@pytest.mark.parametrize("fixture", ["released_model", "released_5m_model"])
def test_the_released_models_predict_what_they_do_in_stock(stock, request, fixture):
    path = request.getfixturevalue(fixture)
    ours = Calculator(path, device="cpu")
    theirs = stock.MatterSimCalculator.from_checkpoint(str(path), device="cpu")
    silicon_carbide = rattled(bulk("SiC", "zincblende", a=4.4, cubic=True))
    for atoms in (silicon_carbide, rattled(bulk("Mo").repeat(2)), rattled(molecule("CH3CH2OH"))):
        energy = theirs.get_potential_energy(atoms)
        assert ours.get_potential_energy(atoms) == pytest.approx(energy, abs=1e-5 * len(atoms))
        np.testing.assert_allclose(ours.get_forces(atoms), theirs.get_forces(atoms), atol=2e-4)
        if atoms.pbc.all():
            np.testing.assert_allclose(ours.get_stress(atoms), theirs.get_stress(atoms), atol=1e-5)


def test_our_file_has_exactly_the_tensors_of_stock(stock):
    model = amplified_model()
    checkpoint = model.as_checkpoint()
    theirs = stock.M3Gnet(device="cpu", **checkpoint["model_args"])
    shapes = {name: values.shape for name, values in theirs.state_dict().items()}
    assert {name: values.shape for name, values in checkpoint["model"].items()} == shapes


def test_computed_constants_equal_stocks(stock):
    theirs = stock.M3Gnet(device="cpu", units=4, cutoff=5.5).state_dict()
    for name, values in basis_constants(ModelShape(cutoff=5.5)).items():
        torch.testing.assert_close(values, theirs[name], rtol=2e-6, atol=0, msg=name)


def test_constants_in_the_file_decide(stock, tmp_path):
    """Stock's fine-tuning with another --cutoff writes files whose basis keeps the old one."""
    path = tmp_path / "stock.pth"
    stock.write_amplified_checkpoint(path, units=8, num_blocks=1)
    stock.load(path, cutoff=4.6).save(str(path))
    _, forces, _ = predict(read_model(path), skewed_crystal())
    assert relative_error(forces, stock.calculate(path, skewed_crystal()).get_forces()) < 1e-4
