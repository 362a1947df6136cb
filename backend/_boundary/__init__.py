"""What stands between a caller's tensors and native code, which reads only plain dense memory."""
