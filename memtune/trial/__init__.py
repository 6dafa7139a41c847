"""The code that runs in a trial's process. `tuning` is the caller's side, and starts it."""
