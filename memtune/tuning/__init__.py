"""The tuners, oracles, and what passes between them and a trial."""
