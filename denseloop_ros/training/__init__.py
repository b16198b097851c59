"""Training the descriptor network, ONNX export, and fitting the loop decision."""
