"""The C++ functions behind public Python ones. Dynamo records these, so their forms must name them."""

import torch

pad = torch._C._nn.pad
pack_padded_sequence = torch._pack_padded_sequence
pad_packed_sequence = torch._pad_packed_sequence
