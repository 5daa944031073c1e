"""Mixed precision: trace a model in 16 bits, and keep in f32 what rounding would ruin."""
