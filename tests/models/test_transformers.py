"""Tiny models of transformers with random weights, each with its own way of depending on data."""

import torch
import transformers
from models.exported import check_exported
from transformers.models.qwen2_vl.configuration_qwen2_vl import Qwen2VLVisionConfig
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel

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


def test_qwen2_vl_attends_within_each_image():
    def images(*grids):
        grids = torch.tensor(grids)
        return torch.randn(int(grids.prod(1).sum()), 3 * 2 * 2 * 2), grids

    config = Qwen2VLVisionConfig(
        depth=1, embed_dim=16, hidden_size=8, num_heads=2, mlp_ratio=1, patch_size=2, initializer_range=0.2
    )
    model = OneOutput(
        Qwen2VisionTransformerPretrainedModel(config), "hidden_states grid_thw", "pooler_output"
    )
    check_exported(model, [images((1, 4, 2), (1, 2, 2)), images((1, 2, 6), (3, 2, 2), (1, 2, 2))])


def test_vits_speaks_for_as_long_as_it_predicts():
    config = transformers.VitsConfig(
        **TEXT,
        ffn_dim=8,
        flow_size=4,
        spectrogram_bins=5,
        upsample_initial_channel=8,
        upsample_rates=(2,),
        upsample_kernel_sizes=(4,),
        resblock_kernel_sizes=(3,),
        resblock_dilation_sizes=((1,),),
        use_stochastic_duration_prediction=False,
        duration_predictor_filter_channels=8,
        prior_encoder_num_flows=1,
        prior_encoder_num_wavenet_layers=1,
        posterior_encoder_num_wavenet_layers=1,
        noise_scale=0.0,
    )
    model = OneOutput(transformers.VitsModel(config), "input_ids attention_mask", "waveform")
    check_exported(model, [tokens(9, 6, 4), tokens(3, 2)])
