"""Choosing each GPU stage's tile: cut it out, compile its candidates, and time them on the device."""
