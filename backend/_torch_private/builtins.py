"""Private functions behind public ones. Dynamo sees these, so their forms must name them."""

import torch
import torch._refs

pad = torch._C._nn.pad
pack_padded_sequence = torch._pack_padded_sequence
pad_packed_sequence = torch._pad_packed_sequence
no_torch_function = torch._C.DisableTorchFunction
tensor = torch._refs.tensor  # takes symbolic numbers
nested_values = torch._nested_get_values
cross_entropy_loss = torch._C._nn.cross_entropy_loss
nll_loss_nd = torch._C._nn.nll_loss_nd
