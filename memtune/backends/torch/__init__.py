"""The PyTorch back end. Nothing outside this package imports PyTorch."""
