"""What stands between a `torch.compile` call and native code, which reads only plain dense memory."""
