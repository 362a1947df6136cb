"""A tiny model of transformers with random weights."""

import pytest
import torch
import transformers
from export.harness import Lowered, varying
from models.exported import check_exported

import latebind

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 38, "initializer_range": 0.2}


class OneOutput(torch.nn.Module):
    def __init__(self, net, inputs, output, **options):
        super().__init__()
        self.net, self.inputs, self.output, self.options = net.eval(), inputs.split(), output, options

    def forward(self, first, second):
        return self.net(**dict(zip(self.inputs, (first, second), strict=True)), **self.options)[self.output]


def tokens(*lengths):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.randint(3, 37, mask.shape), mask.long()


def test_mixtral_loops_over_the_experts_that_were_hit():
    config = transformers.MixtralConfig(
        **TEXT, num_key_value_heads=1, num_local_experts=6, experts_implementation="eager"
    )
    net = transformers.MixtralForCausalLM(config)
    model = OneOutput(net, "input_ids attention_mask", "logits", use_cache=False)
    check_exported(model, [tokens(7, 4, 5), tokens(1), tokens(2, 9)])


class Writer(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        config = transformers.LlamaConfig(**TEXT, num_key_value_heads=1, pad_token_id=0, eos_token_id=[2, 5])
        self.net, self.options = transformers.LlamaForCausalLM(config).eval(), options

    def forward(self, ids, mask):
        return self.net.generate(ids, attention_mask=mask, **self.options)


def prompts(*lengths):
    ids, mask = tokens(*lengths)
    return (ids * mask).flip(1), mask.flip(1)


@torch.no_grad()
def test_llama_samples_from_left_padded_prompts():
    model = Writer(max_new_tokens=6, do_sample=True, temperature=0.8, top_k=20, top_p=0.9)
    calls = [prompts(5, 3), prompts(4, 4, 4), prompts(1), prompts(2, 7)]
    run = Lowered(latebind.export(model, calls[0], dynamic_shapes=varying(calls)))
    for seed, call in enumerate(calls):
        torch.manual_seed(seed)
        expected = model(*call)
        torch.manual_seed(seed)
        assert run(*call).tolist() == expected.tolist()


def test_a_loop_fills_the_librarys_cache_for_as_long_as_the_caller_allows():
    net = Writer().net

    def write(ids, budget):
        cache, new = transformers.DynamicCache(config=net.config), ids
        for _ in range(budget.item()):
            new = net(new, None, None, cache, use_cache=True).logits[:, -1:].argmax(-1)
            ids = torch.cat([ids, new], 1)
            if new.item() == 2:
                break
        return ids

    check_exported(write, [(tokens(n)[0], torch.tensor(budget)) for n, budget in ((4, 5), (1, 1), (3, 0))])


@pytest.mark.slow
@torch.no_grad()
def test_whisper_splits_its_tokens_into_segments():
    config = transformers.WhisperConfig(
        vocab_size=16, num_mel_bins=4, d_model=8, max_source_positions=6, max_target_positions=16,
        encoder_layers=1, encoder_attention_heads=2, encoder_ffn_dim=8, pad_token_id=0, eos_token_id=1,
        decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=8, bos_token_id=2,
        decoder_start_token_id=2, begin_suppress_tokens=None, init_std=0.5,
    )  # fmt: skip
    net = transformers.WhisperForConditionalGeneration(config).eval()
    check_exported(lambda x: net.generate(x, max_new_tokens=5), [(torch.randn(1, 4, 12),) for _ in range(3)])
