"""The parts of `InteriorPoint`."""
