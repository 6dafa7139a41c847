"""Starting, watching and talking to another process. Nothing here imports Keras."""
