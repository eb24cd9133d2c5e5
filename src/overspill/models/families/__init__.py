"""One module per model family, named after its `model_type`. Each has a `build_decoder(config, weights)`."""
