"""Runs the YOLO of ultralytics, with its own suppression, through torch.compile and as a package.

    pip install ultralytics
    python examples/yolo.py [yolov8n.pt] [yolo.lbp]

Without a checkpoint the weights are random, so the boxes mean nothing, but they are still eager's.
Export traces the path on which suppression runs out of time too, and so prints that warning once.
"""

import sys
import time

import torch
import torch.nn.functional as F
import torchvision
from torch.export import Dim
from ultralytics import ASSETS, YOLO
from ultralytics.utils.nms import non_max_suppression

import latebind

SIZES = [(320, 256), (256, 192), (448, 320), (192, 288)]


class Detector(torch.nn.Module):
    def __init__(self, net, threshold):
        super().__init__()
        self.net, self.threshold = net, threshold

    def forward(self, image):
        return non_max_suppression(self.net(image)[0], self.threshold, 0.45)[0]


def untrained(image):
    """A network whose scores differ from box to box, and a threshold that a few dozen of them pass."""
    torch.manual_seed(0)
    net = YOLO("yolov8n.yaml").model.train()
    for layer in net.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    net(image)
    scores = net.eval()(image)[0][0, 4:].amax(0)
    return net, scores.topk(30).values[-2:].mean().item()


def compare(name, run, model, images):
    for image in images:
        start = time.perf_counter()
        found = run(image)
        seconds = time.perf_counter() - start
        torch.testing.assert_close(found, model(image), rtol=1e-3, atol=5e-2)
        print(f"{name}: {len(found)} boxes at {[*image.shape[2:]]} in {seconds:.3f} s, as in eager")


@torch.no_grad()
def main(checkpoint=None, path="yolo.lbp"):
    photo = torchvision.io.decode_image(ASSETS / "bus.jpg")[None] / 255
    images = [F.interpolate(photo, size, mode="bilinear") for size in SIZES]
    model = Detector(*((YOLO(checkpoint).model, 0.25) if checkpoint else untrained(images[0]))).eval()

    compare(
        "torch.compile", torch.compile(model, backend="latebind", fullgraph=True, dynamic=True), model, images
    )

    any_size = {2: 32 * Dim("height", min=2, max=40), 3: 32 * Dim("width", min=2, max=40)}
    program = latebind.export(model, (images[0],), dynamic_shapes=(any_size,))
    compare("package", latebind.load(latebind.package(program, path)), model, images)


if __name__ == "__main__":
    main(*sys.argv[1:])
