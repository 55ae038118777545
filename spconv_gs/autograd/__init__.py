"""Operations with gradients, on flat tensors."""
