"""What the operations share: their types, operand checks and limits. Importable with any JAX."""
