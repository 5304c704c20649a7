"""CENet's loss: weighted NLL, Lovasz-softmax and boundary."""
