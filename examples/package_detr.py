"""Packages pretrained DETR with the post-processing of transformers, for any image size and threshold.

    python examples/package_detr.py [IMAGE] [detr.lbp]

The model is downloaded from huggingface.co on the first run. The default image is a portrait that
matplotlib ships.
"""

import sys
import time

import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch.export import Dim
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import latebind

NAME = "facebook/detr-resnet-50"
# The image's shorter side in pixels, and the least score of a detection.
SETTINGS = [(320, 0.9), (224, 0.3), (417, 0.02)]


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = AutoModelForObjectDetection.from_pretrained(NAME)
        self.processor = AutoImageProcessor.from_pretrained(NAME)

    def forward(self, pixels, original_size, threshold):
        outputs = self.net(pixel_values=pixels)
        return self.processor.post_process_object_detection(outputs, threshold, original_size[None])[0]


def arguments(processor, image, side, threshold):
    size = {"shortest_edge": side, "longest_edge": 2 * side}
    pixels = processor(image, size=size, return_tensors="pt")["pixel_values"]
    return pixels, torch.tensor([image.height, image.width]), torch.tensor(threshold)


@torch.no_grad()
def main(image_file=None, path="detr.lbp"):
    image = Image.open(image_file or get_sample_data("grace_hopper.jpg", asfileobj=False)).convert("RGB")
    model = Detector().eval()
    calls = [arguments(model.processor, image, *setting) for setting in SETTINGS]

    start = time.perf_counter()
    any_size = {2: Dim("height", min=64), 3: Dim("width", min=64)}
    program = latebind.export(model, calls[0], dynamic_shapes=(any_size, None, None))
    detect = latebind.load(latebind.package(program, path))
    print(f"Wrote {path} in {time.perf_counter() - start:.0f} s")

    for call in calls:
        found, expected = detect(*call), model(*call)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-2)
        torch.testing.assert_close(found["scores"], expected["scores"], rtol=0, atol=1e-3)
        (height, width), threshold = call[0].shape[2:], call[2].item()
        print(
            f"{height} by {width}, threshold {threshold:.2f}: {len(found['scores'])} detections, as in eager"
        )
        for best in found["scores"].argsort(descending=True)[:3]:
            name = model.net.config.id2label[found["labels"][best].item()]
            print(f"  {name} {found['scores'][best]:.3f} at {found['boxes'][best].round().int().tolist()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
