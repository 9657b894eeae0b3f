"""`qwen3-jax check`"""


def check() -> None:
    """Run each GPU kernel beside its plain-JAX reference, and print a report for a bug. Needs no model."""
    from qwen3_jax.cli.kernel_checks import check_kernels

    check_kernels()
