"""Reading a model's sizes off the model itself, without its weights."""
