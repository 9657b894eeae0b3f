"""Writing a stored GGUF file again, with changes."""

import gguf

import qwen3_jax as qj
from tests.checkpoint.gguf.cases import STORED


def load(source, **keywords):
    return qj.load_model(source, "float32", progress=False, **keywords)


def rewritten(name, path, keys=None, tensors=None, **options):
    """`keys` and `tensors` replace the file's, or with None remove them. A tensor is its data and its type."""
    reader = gguf.GGUFReader(STORED / f"{name}.gguf")
    own = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")} | (keys or {})
    writer = gguf.GGUFWriter(path, own.pop("general.architecture"), **options)
    for key, value in own.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor, found in (
        {each.name: (each.data, each.tensor_type) for each in reader.tensors} | (tensors or {})
    ).items():
        if found is not None:
            writer.add_tensor(tensor, found[0], raw_dtype=found[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
