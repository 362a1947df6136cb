"""Pretrained models, called as their library's users call them.

They are downloaded from huggingface.co on the first run. A `ctranslate2` method does the same job with that
engine, from a folder that holds the converted model.
"""

from __future__ import annotations

import shutil
import subprocess
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from workloads import Calls, Workload

APPLICATIONS: dict[str, Workload] = {}


class Application(nn.Module):
    checkpoint: ClassVar[str]
    loader: ClassVar[str]  # a class of transformers

    def __init_subclass__(cls, name: str) -> None:
        APPLICATIONS[name] = Workload(cls, lambda scale=1: cls.calls(), has_mask=False)

    def __init__(self) -> None:
        super().__init__()
        self.net = getattr(transformers, self.loader).from_pretrained(self.checkpoint)

    @classmethod
    def calls(cls) -> Calls:
        raise NotImplementedError

    @classmethod
    def tokenizer(cls) -> Any:
        return transformers.AutoTokenizer.from_pretrained(cls.checkpoint)

    @classmethod
    def tokenised(cls, *texts: str) -> Calls:
        return [(cls.tokenizer()(text, return_tensors="pt").input_ids,) for text in texts]


class Detector(Application, name="detr_detection"):
    checkpoint, loader = "facebook/detr-resnet-50", "AutoModelForObjectDetection"

    def __init__(self) -> None:
        super().__init__()
        self.processor = transformers.AutoImageProcessor.from_pretrained(self.checkpoint)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        (found,) = self.processor.post_process_object_detection(self.net(pixel_values=pixels), 0.02)
        return found["scores"], found["labels"], found["boxes"]

    @classmethod
    def calls(cls) -> Calls:
        sizes = (384, 512), (320, 352)
        return [(F.interpolate(torch.randn(1, 3, 9, 12), size, mode="bicubic"),) for size in sizes]


class Writer(Application, name="gpt2_greedy"):
    """Continues a prompt until a line ends."""

    checkpoint, loader = "distilbert/distilgpt2", "AutoModelForCausalLM"
    newline, most = 198, 32

    def forward(self, ids: Tensor) -> Tensor:
        limits = {"max_new_tokens": self.most, "eos_token_id": self.newline, "pad_token_id": self.newline}
        return self.net.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)

    @classmethod
    def calls(cls) -> Calls:
        return cls.tokenised(
            "The harbour was quiet that morning, and the only boat",
            "To bake bread you need flour, water and",
            "When the train finally reached the mountains, the passengers began to",
        )

    def ctranslate2(self, library: Any, folder: str) -> Any:
        engine, tokenizer = library.Generator(folder, intra_threads=torch.get_num_threads()), self.tokenizer()
        limits = {"max_length": self.most, "end_token": [self.newline], "return_end_token": True}

        def run(ids: Tensor) -> Tensor:
            prompt = tokenizer.convert_ids_to_tokens(ids[0].tolist())
            (result,) = engine.generate_batch([prompt], include_prompt_in_result=False, **limits)
            return torch.cat([ids, torch.tensor(result.sequences_ids)], 1)

        return run


class Embedder(Application, name="sentence_embeddings"):
    """Embeds a padded batch, and pools its real tokens."""

    checkpoint, loader = "sentence-transformers/all-MiniLM-L6-v2", "AutoModel"

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.pooled(self.net(input_ids=ids, attention_mask=mask).last_hidden_state, mask)

    @staticmethod
    def pooled(states: Tensor, mask: Tensor) -> Tensor:
        return F.normalize((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True), dim=1)

    @classmethod
    def calls(cls) -> Calls:
        def batch(texts: int) -> tuple[Tensor, ...]:
            lengths = (torch.randn(texts) * 0.6 + 3.1).exp().clamp(4, 128).long()
            mask = (torch.arange(lengths.max()) < lengths[:, None]).long()
            return torch.randint(1000, 30000, mask.shape) * mask, mask

        return [batch(16), batch(4), batch(32)]

    def ctranslate2(self, library: Any, folder: str) -> Any:
        import numpy

        engine = library.Encoder(folder, intra_threads=torch.get_num_threads())

        def run(ids: Tensor, mask: Tensor) -> Tensor:
            texts = [row[:length] for row, length in zip(ids.tolist(), mask.sum(1).tolist(), strict=True)]
            states = numpy.array(engine.forward_batch(texts).last_hidden_state)
            return self.pooled(torch.from_numpy(states), mask)

        return run


class Translator(Application, name="t5_beam_search"):
    checkpoint, loader = "google-t5/t5-small", "AutoModelForSeq2SeqLM"

    def forward(self, ids: Tensor) -> Tensor:
        return self.net.generate(ids, attention_mask=torch.ones_like(ids), num_beams=4, max_new_tokens=48)

    @classmethod
    def calls(cls) -> Calls:
        sentences = (
            "The library opens at nine and closes at six.",
            "Thank you very much.",
            "We would like to know when the next train to the city leaves, and how much a ticket costs.",
        )
        return cls.tokenised(*(f"translate English to German: {each}" for each in sentences))

    def ctranslate2(self, library: Any, folder: str) -> Any:
        engine = library.Translator(folder, intra_threads=torch.get_num_threads())
        tokenizer = self.tokenizer()

        def run(ids: Tensor) -> Tensor:
            source = tokenizer.convert_ids_to_tokens(ids[0].tolist())
            (best,) = engine.translate_batch(
                [source], beam_size=4, max_decoding_length=48, return_end_token=True
            )
            return torch.tensor([[0, *tokenizer.convert_tokens_to_ids(best.hypotheses[0])]])

        return run


class Transcriber(Application, name="whisper_transcribe"):
    checkpoint, loader = "openai/whisper-tiny", "WhisperForConditionalGeneration"

    def forward(self, features: Tensor) -> Tensor:
        return self.net.generate(features, language="en", task="transcribe", max_new_tokens=64)

    @classmethod
    def calls(cls) -> Calls:
        extract = transformers.AutoProcessor.from_pretrained(cls.checkpoint).feature_extractor
        sentences = (
            "Please turn on the lights in the kitchen.",
            "Tomorrow will be cloudy in the morning, with some rain later in the day and a light wind.",
        )
        sounds = (_spoken(each).numpy() for each in sentences)
        return [(extract(each, sampling_rate=16000, return_tensors="pt").input_features,) for each in sounds]

    def ctranslate2(self, library: Any, folder: str) -> Any:
        engine = library.models.Whisper(folder, intra_threads=torch.get_num_threads())
        prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

        def run(features: Tensor) -> Tensor:
            view = library.StorageView.from_array(features.contiguous().numpy())
            return torch.tensor(engine.generate(view, [prompt], beam_size=1, max_length=128)[0].sequences_ids)

        return run


def _spoken(text: str) -> Tensor:
    """Samples at 16 kHz."""
    if not shutil.which("espeak-ng"):
        raise RuntimeError("this benchmark needs espeak-ng, to speak its inputs")
    header, rate = 44, 22050
    wave = subprocess.check_output(["espeak-ng", "--stdout", text])
    samples = torch.frombuffer(bytearray(wave[header:]), dtype=torch.int16) / 32768
    return F.interpolate(samples[None, None], scale_factor=16000 / rate, mode="linear")[0, 0]
