"""What each TOSA operator does to one element, written once for scalars and for vectors."""
