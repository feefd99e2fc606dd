"""int8, fp16 and int4: a quantised graph that travels with the float model."""
