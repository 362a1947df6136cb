"""A detector's post-processing, compiled once for every number of detections. It downloads nothing."""

import statistics
import time

import torch
from torchvision.ops import nms

import latebind


class Postprocess(torch.nn.Module):
    def forward(self, logits, deltas, anchors):
        scores = logits.sigmoid()
        box, label = torch.nonzero(scores > 0.3, as_tuple=True)
        score, delta, anchor = scores[box, label], deltas[box], anchors[box]
        centre = anchor[:, :2] + delta[:, :2] * anchor[:, 2:]
        half = anchor[:, 2:] * delta[:, 2:].exp() / 2
        corners = torch.cat([centre - half, centre + half], dim=1).clamp(0, 640)
        keep = nms(corners + label[:, None] * 1024.0, score, 0.5)
        return corners[keep], score[keep], label[keep]


def detector_output(confident, anchors=8400, classes=80):
    """What a detector's head might give for an image, with this many scores above the threshold."""
    logits = torch.randn(anchors * classes).clamp(max=3) - 5
    logits[torch.randperm(len(logits))[:confident]] = torch.linspace(-0.5, 3, confident)
    boxes = torch.cat([torch.rand(anchors, 2) * 640, torch.rand(anchors, 2) * 200 + 40], dim=1)
    return logits.view(anchors, classes), torch.randn(anchors, 4) * 0.2, boxes


def milliseconds(function, args):
    times = []
    for _ in range(50):
        start = time.perf_counter()
        function(*args)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model, images = Postprocess(), [detector_output(count) for count in (300, 0, 1, 40, 900)]
    print(latebind.explain(model, *images[0]), end="\n\n")

    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    fast = torch.compile(model, backend="latebind")
    print("detections  eager ms  latebind ms")
    for image in images:
        detections = fast(*image)
        torch.testing.assert_close(detections, model(*image), rtol=1e-5, atol=1e-4)
        print(
            f"{len(detections[0]):10}  {milliseconds(model, image):8.3f}  {milliseconds(fast, image):11.3f}"
        )
    print(f"\nAll results match eager's. Compilations: {graphs['unique_graphs'] - before}")


if __name__ == "__main__":
    main()
