"""What memtune needs of private names while Keras uses PyTorch."""
