"""Reading a model's sizes off the model itself, without its weights.

This is the one part of planning that imports torch and the engine, so only workers import it.
"""
