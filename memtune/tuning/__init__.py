"""The keras-tuner face of memtune: tuners, oracles, and what passes between them and a trial."""
