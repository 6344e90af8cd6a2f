"""Loading and inspecting a model, and running it on packed sequences."""
