import pytest
import torch

import secateur
from secateur.architectures.small import NETWORKS


def parameters(name):
    return sum(p.numel() for p in NETWORKS[name]((3, 32, 32), 10).parameters())


def test_sizes_are_the_known_ones():
    assert parameters("mlp") == 3073 * 128 + 129 * 128 + 129 * 10
    assert parameters("lenet") == 62_006
    assert parameters("small_vgg11") == parameters("small_vgg11_bn") == 9_231_114
    assert parameters("small_resnet18") == 11_173_962


@pytest.mark.parametrize("name", NETWORKS)
def test_grey_oblong_images(name):
    net = NETWORKS[name]((1, 28, 21), 7).eval()
    assert net(torch.zeros(1, 1, 28, 21)).shape == (1, 7)
    assert any("running_mean" in key for key in net.state_dict()) == ("_bn" in name)


@pytest.mark.parametrize("name", ["lenet_bn", "small_resnet18_bn_ap"])
def test_other_steps_take_them(name):
    model = secateur.load_model(architecture=name, input_size=(1, 12, 12), num_classes=3)
    result = secateur.run([{"type": "prune", "budget": {"macs": 0.5}}], model=model)
    assert result.after.macs <= result.before.macs / 2


def test_a_network_that_would_normalise_single_pixels_is_too_deep():
    with pytest.raises(secateur.SecateurError, match="too deep"):
        secateur.load_model(architecture="small_vgg11", input_size=(3, 16, 16))
