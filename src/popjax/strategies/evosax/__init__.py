"""Any evosax algorithm as a strategy."""
