"""The one way in which the calculator, `run` and the torch-sim model open what a user gives them."""
