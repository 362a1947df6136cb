"""A tiny model of transformers with random weights."""

import torch
import transformers
from models.exported import check_exported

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
