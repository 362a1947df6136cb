"""Patches to `torch.cond` and `torch.while_loop`."""
