"""Reading examples, fitting them to the model and splitting them."""
