"""torchvision's detectors, with their post-processing, agree with PyTorch."""

import pytest
import torch

import anychip

SIZE = 3, 100, 120


def faster_rcnn():
    from torchvision.models import detection

    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    proposals = {"rpn_pre_nms_top_n_test": 100, "rpn_post_nms_top_n_test": 50}
    return detection.FasterRCNN(backbone, 5, min_size=128, max_size=160, box_detections_per_img=10, **proposals)


def ssd():
    from torchvision.models import detection

    sizes = {"num_classes": 91, "topk_candidates": 20, "detections_per_img": 10}
    model = detection.ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None, **sizes)
    for layer in model.modules():  # without real statistics, all its scores would be equal
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    model.train().head(list(model.backbone(torch.randn(4, 3, 320, 320)).values()))
    return model


@pytest.mark.parametrize("make", [faster_rcnn, ssd])
@pytest.mark.patience(4)
@torch.no_grad()
def test_detections(make, device, built):
    torch.manual_seed(0)
    module = make().eval()

    def compile(targets):
        return anychip.compile(module, ([torch.rand(SIZE)],), targets=targets, strict=True)

    with anychip.load(built(make.__name__, compile), device, module.state_dict(), check=False) as model:
        for image in torch.rand(4, *SIZE):
            (expected,) = module([image])
            assert len(expected["labels"])
            torch.testing.assert_close(model([image])[0], expected, atol=1e-2, rtol=1e-3)
