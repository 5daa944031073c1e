"""Plain values that every layer shares: element types, sizes, tolerances, programs and targets."""
