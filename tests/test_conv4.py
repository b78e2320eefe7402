import pytest
import torch
from torch import nn

from uapml_ext import UapmlError
from uapml_ext.backbones import Conv4


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 37, 50)])
@pytest.mark.parametrize("training", [True, False])
def test_equals_the_usual_order_of_layers(shape, training, device):
    torch.manual_seed(0)
    network = Conv4(shape[0]).to(device, torch.float64).train(training)
    for block in network.blocks:
        nn.init.normal_(block.norm.weight)
    usual = nn.Sequential(
        *(nn.Sequential(b.conv, b.norm, nn.ReLU(), nn.MaxPool2d(2)) for b in network.blocks)
    )
    images = torch.rand(3, *shape, dtype=torch.float64, device=device)
    found, expected = network(images), usual(images).flatten(1)
    torch.testing.assert_close(found, expected)
    upstream = torch.randn_like(found)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, list(network.parameters()), upstream) for x in (found, expected))
    )


def test_small_images_are_refused():
    with pytest.raises(UapmlError, match="image_size to at least 16"):
        Conv4(1)(torch.zeros(2, 1, 15, 28))
