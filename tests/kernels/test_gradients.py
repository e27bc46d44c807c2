"""Every fused path equals the plain one."""

import contextlib

import pytest
import torch
from ase import Atoms

from mpi_train.devices.device import Device
from mpi_train.devices.precision import Precision
from mpi_train.kernels.native.calls import Rounding
from mpi_train.model.autograd import PlainPredictor
from mpi_train.model.m3gnet.backends.portable import PortablePredictor
from mpi_train.model.m3gnet.shape import ModelShape
from tests.kernels.comparing import exact_results, native, results, worst_error
from tests.structures import amplified_model, assorted, batch_of, labelled_frames

SHAPES = {
    "1M": ModelShape(),
    "5M": ModelShape(units=256, num_blocks=4),
    "3x2": ModelShape(units=21, num_blocks=2, max_n=3, max_l=2, cutoff=4.5, threebody_cutoff=3.6),
    "2x4": ModelShape(units=8, num_blocks=1, max_n=2, max_l=4, threebody_cutoff=5.0),
    "1x1": ModelShape(units=1, num_blocks=2, max_n=1, max_l=1),
}
# Predictor, dtype, and the error that rounding explains.
PATHS = {
    "portable64": (PortablePredictor, torch.float64, 1e-11),
    "portable32": (PortablePredictor, torch.float32, 1e-4),
    "native": (native, torch.float32, 1e-4),
}
FRAMES = labelled_frames(assorted())
each_path = pytest.mark.parametrize(("make", "dtype", "tolerance"), PATHS.values(), ids=PATHS)
WIDE_VECTORS = ("-DPRETEND_WIDE_VECTORS", "-O1")


class FixedShapes(Device):
    wants_fixed_shapes = True


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@each_path
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_any_shape(make, dtype, tolerance, shape):
    model = amplified_model(shape, dtype).requires_grad_()
    assert worst_error(results(make(model), FRAMES), exact_results(model, FRAMES)) < tolerance


@each_path
def test_prediction_without_training_is_the_same(make, dtype, tolerance):
    predictor = make(amplified_model(dtype=dtype))
    graphs = batch_of(predictor.model, FRAMES).graphs
    pairs = zip(predictor(graphs, train=False), predictor(graphs, train=True), strict=True)
    for untracked, tracked in pairs:
        assert not untracked.requires_grad
        assert torch.equal(untracked, tracked)


@each_path
@pytest.mark.parametrize("distance", [4.5, 9.0], ids=["no near edges", "no edges"])
def test_sparse_batches(make, dtype, tolerance, distance):
    frames = labelled_frames([Atoms("CO", positions=[[0, 0, 0], [0, 0, distance]])])
    model = amplified_model(dtype=dtype)
    assert worst_error(results(make(model), frames), exact_results(model, frames)) < 10 * tolerance


@each_path
def test_padding_changes_no_gradient(make, dtype, tolerance):
    model = amplified_model(dtype=dtype)
    padded, expected = results(make(model), FRAMES, FixedShapes()), exact_results(model, FRAMES)
    assert len(padded["forces"]) > len(expected["forces"])
    padded = {name: values[: len(expected[name])] for name, values in padded.items()}
    assert worst_error(padded, expected) < tolerance


@each_path
def test_each_parameter_trained_alone(make, dtype, tolerance):
    model = amplified_model(dtype=dtype).requires_grad_()
    expected = exact_results(model, FRAMES)
    for name, parameter in model.named_parameters():
        model.requires_grad_(False)
        parameter.requires_grad_()
        found = results(make(model), FRAMES)
        assert worst_error({name: found[name]}, {name: expected[name]}) < tolerance, name


@pytest.mark.parametrize("count", [2, 3, 8])
def test_threads_agree_and_repeat_bit_for_bit(count):
    model = amplified_model(dtype=torch.float32)
    predictor = native(model)
    with threads(count):
        first, second = results(predictor, FRAMES), results(predictor, FRAMES)
    assert worst_error(first, exact_results(model, FRAMES)) < 1e-4
    assert worst_error(first, second) == 0


# The bounds say that operands were rounded to 8 or 11 bits: no more, and no less.
BF16_ERROR, FP16_ERROR = (1e-3, 0.1), (1e-4, 0.012)


@pytest.mark.parametrize(
    ("rounding", "bounds"),
    [
        (Rounding.ROUNDED_BF16, BF16_ERROR),
        (Rounding.PAIRED_BF16, BF16_ERROR),
        (Rounding.ROUNDED_FP16, FP16_ERROR),
    ],
)
def test_native_mixed_precision(rounding, bounds):
    model = amplified_model(ModelShape(units=48, num_blocks=2), torch.float32)
    with threads(2):
        found = results(native(model, rounding), FRAMES)
    assert bounds[0] < worst_error(found, exact_results(model, FRAMES)) < bounds[1]


@pytest.mark.parametrize("make", [PlainPredictor, PortablePredictor])
@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bounds"), [(torch.bfloat16, BF16_ERROR), (torch.float16, FP16_ERROR)]
)
def test_mixed_precision_in_torch(make, emulated, dtype, bounds):
    model = amplified_model(dtype=torch.float32)
    model.scale.data /= 30  # keeps this loss's gradient within fp16's range
    found = results(make(model, Precision(dtype, emulated)), FRAMES)
    assert bounds[0] < worst_error(found, exact_results(model, FRAMES)) < bounds[1]


@pytest.mark.parametrize("rounding", [Rounding.FP32, Rounding.PAIRED_BF16])
def test_the_layout_for_avx_512_and_amx_on_any_processor(rounding):
    """With stand-ins for 16 lanes and for AMX. 96 units need both widths of block."""
    model = amplified_model(ModelShape(units=96, num_blocks=2), torch.float32)
    with threads(2):
        found = results(native(model, rounding, WIDE_VECTORS), FRAMES)
    tolerance = 1e-4 if rounding == Rounding.FP32 else BF16_ERROR[1]
    assert worst_error(found, exact_results(model, FRAMES)) < tolerance


def test_fp16_overflow_shows_in_the_gradient():
    """Loss scaling depends on it."""
    model = amplified_model(dtype=torch.float32)
    model.scale.data *= 1e4
    assert (
        not results(native(model, Rounding.ROUNDED_FP16), FRAMES)["edge_encoder"].isfinite().all()
    )
    assert results(native(model, Rounding.ROUNDED_BF16), FRAMES)["edge_encoder"].isfinite().all()
