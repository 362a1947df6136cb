"""Packages pretrained Whisper from sound to text: the spectrogram, `generate` and the tokenizer's decoding.

    python examples/package_whisper.py [whisper.lbp]

The model is downloaded from huggingface.co on the first run. `transcribe.c` runs the package on a sound file.
"""

import sys
import time

import torch
import torch.nn.functional as F
from torch.export import Dim
from transformers import AutoProcessor, WhisperForConditionalGeneration
from transformers.convert_slow_tokenizer import bytes_to_unicode

import latebind

NAME = "openai/whisper-tiny"


def spellings(tokenizer, count):
    """A row of UTF-8 bytes for each token, padded with zeros. Special tokens have none."""
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    tokens = tokenizer.convert_ids_to_tokens(range(tokenizer.eos_token_id))
    width = max(map(len, tokens))
    rows = [bytes(map(byte_of.get, token)).ljust(width, b"\0") for token in tokens]
    return F.pad(torch.tensor(list(map(list, rows)), dtype=torch.uint8), (0, 0, 0, count - len(rows)))


class Transcriber(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = WhisperForConditionalGeneration.from_pretrained(NAME)
        processor = AutoProcessor.from_pretrained(NAME)
        self.extractor = processor.feature_extractor
        self.window = torch.hann_window(self.extractor.n_fft)
        self.filters = torch.from_numpy(self.extractor.mel_filters).T.float().contiguous()
        self.spellings = spellings(processor.tokenizer, self.net.config.vocab_size)

    def features(self, sound):
        """What the library's extractor computes, which takes and gives NumPy arrays."""
        size, hop = self.extractor.n_fft, self.extractor.hop_length
        padded = F.pad(sound.mean(1), (0, self.extractor.n_samples - len(sound)))
        power = torch.stft(padded, size, hop, window=self.window, return_complex=True)[:, :-1].abs() ** 2
        levels = (self.filters @ power).clamp(min=1e-10).log10()
        return (levels.maximum(levels.max() - 8) + 4)[None] / 4

    def forward(self, sound):
        """`sound` has a row for each sample at 16 kHz, and a column for each channel."""
        tokens = self.net.generate(self.features(sound), language="en", task="transcribe", max_new_tokens=200)
        text = self.spellings[tokens[0]]
        return text[text != 0]


@torch.no_grad()
def main(path="whisper.lbp"):
    model = Transcriber().eval()
    start = time.perf_counter()
    sizes = {0: Dim("samples", max=model.extractor.n_samples), 1: Dim("channels")}
    program = latebind.export(model, (torch.zeros(16_000, 2),), dynamic_shapes=(sizes,))
    latebind.package(program, path)
    print(f"Wrote {path} in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
