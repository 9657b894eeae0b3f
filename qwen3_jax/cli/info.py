"""`qwen3-jax info`"""

import platform

from qwen3_jax.cli import terminal
from qwen3_jax.cli.flags import JsonFlag, ModelFlags, with_flag_groups


@with_flag_groups
def info(source: ModelFlags, as_json: JsonFlag = False) -> None:
    """Describe the devices and a model, and say what would run each operation, and why. Loads no model.

    --model may also name a size, such as qwen3-8b, which needs no download.
    """
    import jax

    from qwen3_jax.backends.choose import which_have_run
    from qwen3_jax.generation.dispatch_report import explain_steps
    from qwen3_jax.text.summary import describe

    devices = jax.devices()
    facts = {
        "software": f"Python {platform.python_version()}, jax {jax.__version__}",
        "devices": f"{len(devices)} x {devices[0].device_kind}",
        "kernels": which_have_run(),
        "model": source.model,
    }
    if runtime := source.named_shape():
        facts |= describe(runtime, None)
    else:
        unloaded = source.open()
        runtime = unloaded.runtime
        facts |= describe(runtime, unloaded.defaults())
        if note := unloaded.note_on_size:
            facts["weights"] += f"; {note}"
        if unloaded.adapter_name:
            how = "beside the quantized weights" if runtime.model.updates else "merged into the weights"
            facts["adapter"] = f"{unloaded.adapter_name}, {how}"
        if source.options.draft and runtime.draft:
            facts["draft"] = str(source.options.draft)
    facts |= explain_steps(runtime.model, runtime.options.backend, **runtime.cache_options(1024, 1))
    if as_json:
        terminal.show_json(facts)
    else:
        terminal.show_table(facts)
