"""Trains the toy Vela in `fixtures/vela/toy` on generated support tickets."""
