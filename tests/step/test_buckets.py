import pytest
import torch

from mpi_train.devices.device import Device
from mpi_train.loss import Loss
from mpi_train.model.m3gnet.backends.choice import make_predictor
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.optim.flat import FlatParameters
from tests.structures import amplified_model, assorted, batch_of, labelled_frames


@pytest.mark.parametrize(
    ("dtype", "kernels"),
    [(torch.float32, "plain"), (torch.float32, "auto"), (torch.float64, "auto")],
)
def test_a_bucket_is_announced_when_it_is_final_and_before_the_next_is_computed(dtype, kernels):
    model = amplified_model(ModelShape(units=64, num_blocks=3), dtype)
    flat, batch = FlatParameters(model), batch_of(model, labelled_frames(assorted()))
    prediction = make_predictor(model, Device(), kernels=kernels)(batch.graphs, train=True)
    seen = {}
    with flat.announcing_buckets(lambda count: seen.setdefault(count, flat.gradient.clone())):
        Loss()(prediction, batch.targets)[0].backward()

    assert list(seen) == [1, 2, 3]
    for count, gradient in seen.items():
        boundary = flat.buckets[count - 1].start
        assert torch.equal(gradient[boundary:], flat.gradient[boundary:])
        assert not gradient[:boundary].any()


def test_parameters_that_are_not_trained_are_not_in_the_buffer_that_is_sent():
    model = amplified_model()
    whole = len(FlatParameters(model).gradient)
    model.blocks[0].requires_grad_(False)
    flat = FlatParameters(model)
    assert len(flat.gradient) == whole - sum(part.numel() for part in model.blocks[0].parameters())
    assert sum(span.stop - span.start for span in flat.buckets) == len(flat.gradient)
