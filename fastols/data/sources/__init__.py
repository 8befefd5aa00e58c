"""Everything that `data=` accepts, behind one interface."""
