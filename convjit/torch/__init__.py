"""PyTorch layers, and gradients for tensors."""
