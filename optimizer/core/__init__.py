"""What every part of the compiler builds on: options, storage, the host, and descriptions of tensors."""
