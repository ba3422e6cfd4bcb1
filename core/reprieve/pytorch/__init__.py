"""The part of a guard that uses torch. Adapters import only `guard` and `framework`."""
