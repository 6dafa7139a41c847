"""The calls that need no tuner. They are built on the parts that the tuner uses."""
