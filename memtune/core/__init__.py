"""What every other package uses: the budget, a trial's result, units and argument checks."""
