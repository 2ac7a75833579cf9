"""The functional API: losses, gradients and information measures."""
