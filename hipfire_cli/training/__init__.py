"""`hipfire train`: making a drafter for a model, from its own replies. Only this package uses PyTorch."""
